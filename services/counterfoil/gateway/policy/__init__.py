"""The policy file, and the one pure function that decides by it."""

from importlib.resources import files

from counterfoil.gateway.policy.budgets import Budget
from counterfoil.gateway.policy.decision import decide
from counterfoil.gateway.policy.explanation import Explanation, explain
from counterfoil.gateway.policy.faults import Fault, PolicyError
from counterfoil.gateway.policy.file import PolicyFile, read_policy
from counterfoil.gateway.policy.model import Case, Decision, Policy
from counterfoil.gateway.policy.parsing import parse_policy
from counterfoil.gateway.policy.validation import validate_policy

STARTER_POLICY = files(__name__).joinpath("starter.yaml").read_text(encoding="utf-8")

__all__ = [
    "STARTER_POLICY",
    "Budget",
    "Case",
    "Decision",
    "Explanation",
    "Fault",
    "Policy",
    "PolicyError",
    "PolicyFile",
    "decide",
    "explain",
    "parse_policy",
    "read_policy",
    "validate_policy",
]
