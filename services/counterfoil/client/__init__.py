"""The gateway over HTTP, for the commands that hold only its URL and a key. Importing it needs httpx."""

from counterfoil.client.answers import Accepted, Action, Failed, Intent, Problem, UsedKey
from counterfoil.client.gateway import Gateway, NoAnswer, TurnedDown, open_gateway, retry_request

__all__ = [
    "Accepted",
    "Action",
    "Failed",
    "Gateway",
    "Intent",
    "NoAnswer",
    "Problem",
    "TurnedDown",
    "UsedKey",
    "open_gateway",
    "retry_request",
]
