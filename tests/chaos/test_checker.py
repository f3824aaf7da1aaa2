"""The violations that none of the broken builds commits."""

from dataclasses import fields

import pytest

from tests.chaos.checker import check
from tests.chaos.evidence import Evidence
from tests.chaos.journal import RECEIPTS, REQUESTS, Credit, Journal, SentPayout, SentStep
from tests.chaos.steps import TOPIC

ASKED = {"account": "alice", "amount_minor": 5}
RECEIPT = ASKED | {"balance_minor": 5}
REFUSAL = {"code": "unknown_account", "request": ASKED}
STEP = {"lane": "a", "value": 1, "failures": 1, "refuse": False}
PAYOUT = {"invoice": "p", "amount_minor": 7}
PAID = ("pay_out", PAYOUT)
STAGES = [("c", "RELEASED"), ("c", "SUCCEEDED"), ("p", "RELEASED"), ("p", "DISPATCHING"), ("p", "SUCCEEDED")]
ON, OFF = (None, "KILL_SWITCH_ON"), (None, "KILL_SWITCH_OFF")


def verdict(*, receipt=RECEIPT, receipts=(RECEIPT, RECEIPT), steps=("kept",), payout="fulfilled", **changes):
    """On a sound history of one credit, one payout, one committed step and one rolled back, but for the changes."""
    credit = Credit(key="c", data=ASKED, number=0, began=0, confirmed=1, due=("fulfilled",), receipt=receipt)
    kept = SentStep(key="kept", data=STEP, number=0, began=2, confirmed=3, topic=TOPIC, rolled_back=False)
    undone = SentStep(key="undone", data=STEP, number=1, began=4, topic=TOPIC, rolled_back=True)
    sound = {
        "topics": {
            REQUESTS: {(b"alice", 0): [("c", ASKED)]},
            RECEIPTS: {(b"alice", 0): [("c", each) for each in receipts]},
            TOPIC: {(b"a", 0): [(key, STEP) for key in steps]},
        },
        "intents": [("c", ASKED), ("p", PAYOUT)],
        "statuses": {"c": "fulfilled", "p": "fulfilled"},
        "stages": STAGES,
        "spent": 2,
        "sends": {"p": 1},
        "reclaimed": 0,
        "paid": [PAID],
        "kept_receipts": [("c", RECEIPT)],
        "entries": [("c", "alice", 5, 5)],
        "balances": {"alice": 5},
        "committed_steps": {"kept"},
        "handled_steps": [("kept", "a", 1, 2)],
        "step_outcomes": {"kept": "applied"},
        "parked": [],
        "duplicates": {},
        "lost_sends": [],
    }
    told = SentPayout({"action": "pay_out", "params": PAYOUT}, payout, {"request": PAYOUT, "result": {"paid": "p"}})
    journal = Journal(credits={"c": credit}, payouts={"p": told}, steps={"kept": kept, "undone": undone})
    return {kind for kind, _ in check(journal, Evidence(**sound | changes))}


@pytest.mark.parametrize(
    ("changes", "kinds"),
    [
        ({}, set()),
        ({"steps": ("kept", "undone")}, {"unasked"}),
        ({"handled_steps": [("kept", "a", 1, 1)]}, {"unasked"}),
        ({"handled_steps": [("kept", "a", -1, 2)]}, {"altered"}),
        ({"receipts": (RECEIPT, REFUSAL)}, {"two_outcomes"}),
        ({"receipt": REFUSAL}, {"two_outcomes", "wrong_outcome", "unasked"}),
        ({"balances": {"alice": 10}}, {"wrong_balance"}),
        ({"parked": [("steps", "kept", "dead", "RuntimeError")]}, {"dead_letter"}),
        ({"lost_sends": ["p"]}, {"lost"}),
        ({"paid": []}, {"lost"}),
        ({"paid": [("pay_out", PAYOUT | {"amount_minor": 8})]}, {"altered"}),
        ({"paid": [PAID, ("pay_out", PAYOUT | {"invoice": "q"})]}, {"unasked"}),
        ({"payout": "pending"}, {"lost"}),
        ({"payout": "refused"}, {"unasked"}),
        ({"payout": "denied"}, {"unasked"}),
        ({"payout": "held"}, set()),
        ({"payout": "held", "paid": [PAID, PAID]}, {"paid_twice"}),
        ({"spent": 3}, {"wrong_budget"}),
        ({"stages": STAGES[1:]}, {"wrong_audit"}),
        ({"stages": [STAGES[0], *STAGES]}, {"wrong_audit"}),
        ({"stages": [*STAGES, ("p", "REFUSED")]}, {"wrong_audit"}),
        ({"stages": [ON, *STAGES, OFF]}, {"sent_while_stopped"}),
        ({"stages": [ON, OFF, *STAGES]}, set()),
    ],
)
def test_the_checker_names_what_is_wrong_and_nothing_else(changes, kinds):
    assert verdict(**changes) == kinds


@pytest.mark.parametrize(
    ("partitions", "handled", "kinds"),
    [
        ({0: "ab", 7: "c"}, "abc", set()),
        ({0: "a", 7: "bca"}, "abc", set()),
        ({0: "a", 7: "bc"}, "bac", {"handled_out_of_order"}),
        ({0: "a", 7: "cb"}, "abc", {"delivered_out_of_order"}),
        ({0: "ab", 7: "bc"}, "abbc", {"doubled"}),
        ({0: "abc"}, "ac", {"lost"}),
    ],
)
def test_checker_follows_a_key_across_partitions_and_message_types(partitions, handled, kinds):
    """Steps a, b and c of one key were committed in that order, and b has a type that a deploy added."""
    steps = {
        key: SentStep(
            key=key, data=STEP, number=index, began=2 * index, confirmed=2 * index + 1, topic=TOPIC, rolled_back=False
        )
        for index, key in enumerate("abc")
    }
    steps["b"].version = 2
    records = {(b"a", partition): [(key, STEP) for key in keys] for partition, keys in partitions.items()}
    evidence = Evidence(
        **{field.name: {} for field in fields(Evidence)}
        | {
            "topics": {REQUESTS: {}, RECEIPTS: {}, TOPIC: records},
            "spent": 0,
            "committed_steps": set(steps),
            "handled_steps": [(key, "a", 1, 2) for key in handled],
            "step_outcomes": dict.fromkeys(steps, "applied"),
        }
    )
    assert {kind for kind, _ in check(Journal(steps=steps), evidence)} == kinds
