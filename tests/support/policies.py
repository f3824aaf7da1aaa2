def allow_everything(directory):
    """A policy file that a test may overwrite."""
    file = directory / "policy.yaml"
    file.write_text("rules:\n  - id: everything\n    then: allow\n")
    return file


ASK_ABOVE_500 = """
rules:
  - {id: small, up_to: 500.00 EUR, then: allow}
  - {id: large, currency: EUR, then: ask}
"""


def capped(per, cap="100.00 EUR", rules="rules: [{id: all, currency: EUR, then: allow}]"):
    return f"budgets: [{{id: cap, per: {per}, cap: {cap}, period: forever}}]\n{rules}"
