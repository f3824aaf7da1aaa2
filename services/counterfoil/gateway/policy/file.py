"""The policy as it stands on disk now."""

import asyncio
import logging
from collections.abc import Mapping
from pathlib import Path

from counterfoil.gateway.policy.document import MAX_POLICY_BYTES
from counterfoil.gateway.policy.faults import Fault, PolicyError
from counterfoil.gateway.policy.model import Policy
from counterfoil.gateway.policy.parsing import parse_policy
from counterfoil.gateway.policy.validation import validate_policy
from counterfoil.gateway.policy.values import MAX_FAULTS
from counterfoil.runtime import Worker

log = logging.getLogger("counterfoil.policy")

_LOOKS = 5
_BETWEEN_LOOKS_S = 0.02
_LONGEST_WAIT_S = 1
_UNSET = Fault(None, "COUNTERFOIL_POLICY_FILE is not set", "`counterfoil policy starter` prints a file to begin with.")
_RESTLESS = Fault(None, "the file keeps changing", "Write it elsewhere, and rename it into place.")


def read_policy(path: Path | None, groups: Mapping[str, str]) -> Policy:
    """Read and validate a file once. `groups` maps each registered action to its group.

    Raises `PolicyError`, also when there is no file.
    """
    return _parse(_read(path), groups)


class PolicyFile(Worker):
    """There is no last good policy to fall back on: whoever broke the file may have been tightening it."""

    name = "policy"

    def __init__(self, path: Path | None, groups: Mapping[str, str]) -> None:
        self._path = path
        self._groups = groups
        self._contents: bytes | Fault | None = None
        self._policy: Policy | None = None
        self._settling: asyncio.Task[Policy | None] | None = None

    async def current(self) -> Policy | None:
        """What the file says at this moment, or None if it is missing, unreadable or invalid."""
        if _read(self._path) == self._contents:
            return self._policy
        if self._settling is None or self._settling.done():
            self._settling = asyncio.create_task(self._settle())
        return await asyncio.shield(self._settling)

    async def step(self) -> bool:
        await self.current()
        return False

    async def close(self) -> None:
        if self._settling:
            await self._settling

    async def _settle(self) -> Policy | None:
        """Half a file can be valid and lack its budgets, so new contents count only once they hold still."""
        clock = asyncio.get_running_loop().time
        give_up_at = clock() + _LONGEST_WAIT_S
        while clock() < give_up_at:
            contents = _read(self._path)
            if await self._holds_still(contents):
                outcome: Policy | PolicyError
                try:
                    outcome = await asyncio.to_thread(_parse, contents, self._groups)
                except PolicyError as error:
                    outcome = error
                # A caller who joined during the parse may have seen something newer.
                if _read(self._path) == contents:
                    return self._adopt(contents, outcome)
        return self._adopt(None, PolicyError(_RESTLESS))

    async def _holds_still(self, contents: bytes | Fault) -> bool:
        for _ in range(_LOOKS):
            await asyncio.sleep(_BETWEEN_LOOKS_S)
            if _read(self._path) != contents:
                return False
        return True

    def _adopt(self, contents: bytes | Fault | None, outcome: Policy | PolicyError) -> Policy | None:
        if isinstance(outcome, PolicyError):
            problem = f"no policy, so every new action is denied: {outcome.faults[0]}"
            if problem != self.problem:
                log.error("%s", problem)
            self._policy, self.problem = None, problem
        elif contents != self._contents:
            log.info("policy %s is in force", outcome.version)
            self._policy, self.problem = outcome, None
        self._contents = contents
        return self._policy


def _read(path: Path | None) -> bytes | Fault:
    # By content, since size and modification time can both survive an edit; in the loop, since a thread costs more.
    if path is None:
        return _UNSET
    try:
        with path.open("rb") as file:
            return file.read(MAX_POLICY_BYTES + 1)
    except OSError as error:
        return Fault(None, f"cannot read {path}: {error.strerror}", "Check the path and its permissions.")


def _parse(contents: bytes | Fault, groups: Mapping[str, str]) -> Policy:
    if isinstance(contents, Fault):
        raise PolicyError(contents)
    policy = parse_policy(contents)
    if faults := validate_policy(policy, groups):
        raise PolicyError(*faults[:MAX_FAULTS])
    return policy
