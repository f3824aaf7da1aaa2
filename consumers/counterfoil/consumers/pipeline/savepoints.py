"""The SQL between two listener calls. Each call starts with the state that a transaction of its own would have."""

from collections.abc import Sequence

from counterfoil.contracts import Envelope
from counterfoil.outbox import enqueue_sealed
from counterfoil.outbox.joining import HAS_UNDERIVED_KEY_SQL
from counterfoil.runtime import USE_INDEXES, Driver
from counterfoil.runtime.database import PLAN_AS_USUAL, build_local_settings, build_local_timeouts
from counterfoil.runtime.pooler import PooledDriver

# PostgreSQL caches 64 subtransactions for each transaction; one more slows every reader on the server.
MAX_SAVEPOINTS = 60
# Deferring more constraints than this again after each call is slower than committing.
MAX_DEFERRED_CONSTRAINTS = 200

# A COMMIT has to evaluate the held cursor, and so fails.
_OPEN = "DECLARE no_commit CURSOR WITH HOLD FOR SELECT counterfoil.refuse_commit(); SAVEPOINT call"
_ROLL_BACK = "ROLLBACK TO call; RELEASE call; CLOSE ALL"
# Deferred triggers fire first, while the call's settings, role and temporary tables are still there.
_RESET = "SET CONSTRAINTS ALL IMMEDIATE; CLOSE ALL; RESET SESSION AUTHORIZATION; RESET ROLE; RESET ALL; DISCARD TEMP"

# SET CONSTRAINTS takes names, which are unique only in a table, and needs the right to use their schema.
_DEFERRED_CONSTRAINTS = f"""
SELECT format('%I.%I', nspname, conname), bool_and(condeferred) AND has_schema_privilege(connamespace, 'USAGE')
FROM pg_constraint JOIN pg_namespace ON pg_namespace.oid = connamespace
WHERE conname = ANY (ARRAY(SELECT conname FROM pg_constraint WHERE condeferred))
  AND NOT pg_is_other_temp_schema(connamespace)
GROUP BY connamespace, nspname, conname HAVING bool_or(condeferred) LIMIT {MAX_DEFERRED_CONSTRAINTS + 1}
"""
# A pooler applies a URL's parameters with SET, so a reset would lose them. The others are this transaction's own.
_POOLER_SETTINGS = """
SELECT string_agg(format('; SELECT set_config(%L, %L, false)', name, current_setting(name)), '') FROM (
    SELECT name FROM pg_settings
    WHERE source = 'session' AND setting <> reset_val
      AND name !~ '^(transaction_|statement_timeout|idle_in_transaction)'
      AND name NOT IN ('enable_seqscan', 'plan_cache_mode', 'jit', 'synchronous_commit')
    UNION ALL SELECT 'role' WHERE current_setting('role') <> 'none'
) changed
"""


_HAS_ENQUEUED = "SELECT EXISTS (SELECT FROM counterfoil.outbox WHERE xid = pg_current_xact_id() AND NOT delayed)"


class ReplyOrderError(Exception):
    """A call enqueued a message, which would overtake the buffered replies of earlier calls."""


class CallSavepoints:
    """Opens, releases and rolls back the savepoint of each call in one transaction.

    With `buffers_replies`, replies are written together by `finish`, which saves a round trip for each call.
    """

    def __init__(self, driver: Driver, timeout_s: float, *, buffers_replies: bool) -> None:
        self._driver = driver
        self._buffers_replies = buffers_replies
        self._reset_sql = _RESET
        self._timeouts_sql = build_local_timeouts(timeout_s)
        self._own_settings_sql = f"{build_local_settings(timeout_s)}; {USE_INDEXES}"
        self._remaining_count = 1
        self._has_deferred_constraints = True
        self._has_own_settings = True
        self._open_context_sql: str | None = None
        self._buffered_replies: list[Envelope] = []
        self._has_call_after_reply = False
        # Replies of earlier calls that were written inside the open savepoint.
        self._unreleased_replies: list[Envelope] = []

    async def inspect_database(self, message_count: int) -> None:
        """Prepare for up to `message_count` calls.

        No statement restores the initial mode of all constraints. Where the deferred ones cannot be
        named either, the transaction takes a single call.
        """
        if type(self._driver) is PooledDriver:
            self._reset_sql += await self._driver.fetchval(_POOLER_SETTINGS) or ""
        if message_count == 1:
            return
        constraints = await self._driver.fetch(_DEFERRED_CONSTRAINTS)
        if len(constraints) <= MAX_DEFERRED_CONSTRAINTS and all(is_nameable for _, is_nameable in constraints):
            self._remaining_count, self._has_deferred_constraints = MAX_SAVEPOINTS, bool(constraints)
            if constraints:
                self._reset_sql += f"; SET CONSTRAINTS {', '.join(name for name, _ in constraints)} DEFERRED"

    @property
    def is_full(self) -> bool:
        return self._remaining_count <= 0

    async def open(self, context_sql: str) -> None:
        """Open the savepoint of a call, unless `release` has done so with the same `context_sql`."""
        self._has_call_after_reply |= bool(self._buffered_replies)
        if self._open_context_sql != context_sql:
            opening = f"{PLAN_AS_USUAL}; {_OPEN}" if self._open_context_sql is None else "SELECT"
            await self._driver.execute(f"{opening}; {context_sql}")
            self._open_context_sql, self._has_own_settings = context_sql, False

    async def has_underived_key(self) -> bool:
        """Return whether the open call, or one of its deferred triggers, had SQL `enqueue` generate a random key."""
        if self._has_deferred_constraints:
            await self._driver.execute("SET CONSTRAINTS ALL IMMEDIATE")
        return bool(await self._driver.fetchval(HAS_UNDERIVED_KEY_SQL))

    async def release(self, next_context_sql: str | None) -> None:
        """Keep the call's writes and reset its state. With `next_context_sql`, also open the next savepoint."""
        if self._remaining_count <= 1:
            next_context_sql = None
        next_sql = (
            self._own_settings_sql if next_context_sql is None else f"{self._timeouts_sql}; {_OPEN}; {next_context_sql}"
        )
        await self._driver.execute(f"{self._reset_sql}; RELEASE call; {next_sql}")
        self._remaining_count -= 1
        self._open_context_sql, self._has_own_settings = next_context_sql, next_context_sql is None
        self._unreleased_replies = []

    async def roll_back(self) -> None:
        await self._driver.execute(_ROLL_BACK)
        replies, self._unreleased_replies, self._open_context_sql = self._unreleased_replies, [], None
        await enqueue_sealed(self._driver, replies)

    async def write_replies(self, replies: Sequence[Envelope]) -> None:
        if self._buffers_replies:
            self._buffered_replies += replies
            return
        await enqueue_sealed(self._driver, replies)
        if self._open_context_sql is not None:
            self._unreleased_replies += replies

    async def finish(self) -> None:
        """Write the buffered replies, and leave the transaction ready for the consumer's own statements.

        Raises `ReplyOrderError` if the transaction must be repeated without buffering.
        """
        if self._open_context_sql is not None:
            await self.release(None)
        elif not self._has_own_settings:
            await self._driver.execute(self._own_settings_sql)
        if self._has_call_after_reply and await self._driver.fetchval(_HAS_ENQUEUED):
            raise ReplyOrderError
        await enqueue_sealed(self._driver, self._buffered_replies)
