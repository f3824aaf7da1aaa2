"""Classifies what a listener raised. Pure."""

import traceback

from asyncpg import InvalidCachedStatementError, OutdatedSchemaCacheError

from counterfoil.consumers.errors import Refused
from counterfoil.consumers.listener import Policy
from counterfoil.consumers.pipeline.types import Failure
from counterfoil.runtime import is_contention, is_outage
from counterfoil.runtime.database import causes, has_sqlstate

# Disk full, out of memory, I/O error, lock timeout.
_RESOURCE_SQLSTATES = ("53100", "53200", "58030", "55P03")

_SWALLOWED = Failure(
    "swallowed_database_error",
    "the listener caught a database error and went on; use session.begin_nested() around what may fail",
)


def is_transient(error: BaseException) -> bool:
    """Return whether `error` usually has a cause outside the message: contention, resources or a schema change."""
    return (
        is_contention(error)
        or has_sqlstate(error, *_RESOURCE_SQLSTATES)
        or any(isinstance(cause, InvalidCachedStatementError | OutdatedSchemaCacheError) for cause in causes(error))
    )


def classify_error(policy: Policy, error: BaseException) -> Failure | Refused:
    """Return the refusal or the failure that `error` holds.

    A group is a refusal only if all its members are, and a refusal that an outage caused must not become final.
    """
    chains = _list_cause_chains(error)
    refusals = [next((link for link in chain if isinstance(link, Refused)), None) for chain in chains]
    if refusals[0] is not None and all(refusals) and not (is_outage(error) or is_transient(error)):
        return refusals[0]
    # Rolling back a failed statement is what `begin_nested` is for. Any other database error is the better cause.
    if has_sqlstate(error, "25P02") and len(chains) == 1:
        return _SWALLOWED
    is_final = any(isinstance(link, policy.never_retry) for chain in chains for link in (error, *chain))
    failed_chain = next((chain for chain, refusal in zip(chains, refusals, strict=True) if not refusal), chains[0])
    return build_failure(failed_chain[0], retriable=not is_final)


def build_failure(error: BaseException, *, retriable: bool = True) -> Failure:
    # The message first, as the stored text has a limit; then the innermost frames.
    summary = "".join(traceback.format_exception_only(error)).strip()[:1500]
    frames = "".join(traceback.format_tb(error.__traceback__, limit=-8))
    return Failure(type(error).__name__, f"{summary}\n{frames}", retriable)


def _list_cause_chains(error: BaseException, wrappers: tuple[BaseException, ...] = ()) -> list[list[BaseException]]:
    """Return, for each member of a group, the exceptions that `raise ... from` links, outermost first."""
    chain, link = list(wrappers), error
    while not isinstance(link, BaseExceptionGroup):
        chain.append(link)
        if link.__cause__ is None or link.__cause__ in chain:
            return [chain]
        link = link.__cause__
    members = [member for member in link.exceptions if member not in chain]
    return [leaf for member in members for leaf in _list_cause_chains(member, tuple(chain))] or [chain]
