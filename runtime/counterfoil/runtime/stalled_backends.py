"""Labels our transactions, and terminates a labelled backend whose client has stopped responding.

A client that stalls between prepare and execute, inside a COPY or while receiving rows leaves its
backend `active`. Neither `statement_timeout` nor `idle_in_transaction_session_timeout` fires then, and
`transaction_timeout` exists only from PostgreSQL 17 and would also limit a healthy transaction.
"""

import logging
from collections.abc import Collection

from counterfoil.runtime.monitored_connection import STATEMENT_LABEL, Driver

log = logging.getLogger("counterfoil.database")

AUTOCOMMIT_TIMEOUT_S = 10

# A label is a shared advisory lock on (class, value), which nobody waits for. Unlike application_name,
# it cannot be changed by a listener or by RESET ALL, and it ends with the transaction.
_TIMEOUT_CLASS = 0x43464C01
_TOKEN_CLASS = 0x43464C02

# state_change is the start of the current statement or gap. pg_locks is read only if there is a candidate.
# A closed connection's running statement is ended too, because a listener can lift its statement_timeout. A COMMIT
# is not: ending its wait for a synchronous standby would make it visible before it is replicated.
_TERMINATE_STALLED = f"""
WITH candidates AS MATERIALIZED (
    SELECT pid, clock_timestamp() - state_change AS stalled_for, wait_event_type = 'Client' AS awaits_client,
           state = 'active' AND starts_with(query, '{STATEMENT_LABEL}') AS is_autocommit
    FROM pg_stat_activity JOIN pg_roles ON pg_roles.oid = usesysid
    WHERE datname = current_database() AND state <> 'idle'
      AND (wait_event_type = 'Client' OR cardinality($2::bigint[]) > 0 AND query NOT LIKE 'COMMIT%')
      AND state_change < clock_timestamp() - interval '1 s'
      AND (pg_has_role(usesysid, 'USAGE') OR pg_has_role('pg_signal_backend', 'USAGE'))
      AND (NOT rolsuper OR current_setting('is_superuser') = 'on')
), labels AS MATERIALIZED (
    SELECT pid, classid::bigint AS class, objid::bigint AS value FROM pg_locks
    WHERE locktype = 'advisory' AND objsubid = 2 AND mode = 'ShareLock' AND EXISTS (SELECT FROM candidates)
)
SELECT pid, extract(epoch FROM stalled_for)::float8, pg_terminate_backend(pid) FROM candidates
WHERE awaits_client AND is_autocommit AND stalled_for > make_interval(secs => $1)
   OR awaits_client AND stalled_for > (
       SELECT max(value) * interval '1 ms' FROM labels WHERE labels.pid = candidates.pid AND class = {_TIMEOUT_CLASS}
   )
   OR pid IN (SELECT pid FROM labels WHERE class = {_TOKEN_CLASS} AND value = ANY ($2::bigint[]))
"""


def build_timeout_label(timeout_ms: int) -> str:
    """Return an SQL expression that lets any process end this transaction once it stalls for `timeout_ms`."""
    return f"pg_advisory_xact_lock_shared({_TIMEOUT_CLASS}, {timeout_ms})"


def build_token_label(token: int) -> str:
    """Return an SQL expression that marks this transaction as belonging to the connection with `token`."""
    return f"pg_advisory_xact_lock_shared({_TOKEN_CLASS}, {token})"


async def terminate_stalled_backends(connection: Driver, closed_tokens: Collection[int]) -> None:
    """Terminate each labelled backend that waits for its client and has exceeded its timeout.

    `closed_tokens` identifies connections that this process has closed. If the network lost the close,
    their transactions are still open. Those, and their running statements, are ended without waiting for a timeout.
    """
    for pid, stalled_s, _ in await connection.fetch(_TERMINATE_STALLED, AUTOCOMMIT_TIMEOUT_S, list(closed_tokens)):
        log.warning("terminated PostgreSQL backend %d, whose client had sent nothing for %.0f s", pid, stalled_s)
