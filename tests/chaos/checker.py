"""Compares the journal with the evidence. No I/O, and no code of the product."""

from collections import Counter, defaultdict
from itertools import chain
from math import inf

from tests.chaos.journal import FINAL, RECEIPTS, REQUESTS, outcome_of
from tests.chaos.steps import TOPIC

_OUTCOME_STAGES = {"fulfilled": ["SUCCEEDED"], "refused": ["REFUSED"], "denied": ["DENIED"]}


def check(journal, evidence):
    """Yields the kind and the detail of each violation."""
    asked = {key: credit.data for key, credit in journal.credits.items()}
    asked |= {key: payout.proposal["params"] for key, payout in journal.payouts.items()}
    yield from _exactly_once("the gateway's intents", asked, evidence.intents)
    yield from _credits(journal.credits, evidence)
    yield from _payouts(journal.payouts, evidence)
    yield from _governance(journal, evidence)
    yield from _ledger(journal.credits, evidence)
    yield from _steps(journal.steps, evidence)
    for key in evidence.lost_sends:
        yield "lost", f"a send of {key} is reported as missing from the database, which lost no commit"
    for owner, operation, state, cause in evidence.parked:
        yield "dead_letter" if state == "dead" else "still_parked", f"{operation} is {state} at {owner}: {cause}"


def _credits(credits, evidence):
    asked = {key: credit.data for key, credit in credits.items()}
    told = {key: credit.receipt for key, credit in credits.items()}
    yield from _topic(REQUESTS, evidence, credits, asked)
    yield from _topic(RECEIPTS, evidence, credits, told, differing="two_outcomes")
    yield from _exactly_once("the gateway's receipts", told, evidence.kept_receipts, differing="two_outcomes")
    for key, credit in credits.items():
        if credit.receipt is None:
            yield "lost", f"{key} was accepted, and its caller never got an outcome"
        elif outcome_of(credit.receipt) not in credit.due:
            yield "wrong_outcome", f"{key} should be {' or '.join(credit.due)}, and got {credit.receipt}"
        elif not credit.data.items() <= credit.receipt.get("request", credit.receipt).items():
            yield "altered", f"{key} asked for {credit.data}, and its receipt is {credit.receipt}"


def _ledger(credits, evidence):
    promised = {
        key: (credit.data["account"], credit.data["amount_minor"], credit.receipt["balance_minor"])
        for key, credit in credits.items()
        if credit.receipt and outcome_of(credit.receipt) == "fulfilled"
    }
    yield from _exactly_once("the ledger's entries", promised, [(key, tuple(rest)) for key, *rest in evidence.entries])
    totals, applied = Counter(), defaultdict(list)
    for key, account, amount_minor, balance_minor in evidence.entries:
        totals[account] += amount_minor
        applied[account].append(key)
        if balance_minor != totals[account]:
            yield "wrong_balance", f"{key} left {account} at {balance_minor}, not {totals[account]}"
    for account, balance_minor in evidence.balances.items():
        if balance_minor != totals[account]:
            yield "wrong_balance", f"{account} holds {balance_minor}, and its entries sum to {totals[account]}"
    for account, keys in applied.items():
        yield from _in_order("handled_out_of_order", account, keys, credits)


def _payouts(payouts, evidence):
    paid = Counter(data["invoice"] for _, data in evidence.paid)
    for action, data in evidence.paid:
        if (payout := payouts.get(data["invoice"])) is None:
            yield "unasked", f"{action} paid {data}, which nobody proposed"
        elif (action, data) != (payout.proposal["action"], payout.proposal["params"]):
            yield "altered", f"{action} paid {data} for {payout.proposal}"
    for key, payout in payouts.items():
        if paid[key] > 1:
            yield "paid_twice", f"{key} has {paid[key]} effects at its bank"
        if payout.status not in (*FINAL, "held"):
            yield "lost", f"{key} ended {payout.status}, which is neither final nor held"
        elif payout.status == "fulfilled":
            if not paid[key]:
                yield "lost", f"{key} is fulfilled, and has no effect at its bank"
            if payout.receipt != {"request": payout.proposal["params"], "result": {"paid": key}}:
                yield "altered", f"{key} asked for {payout.proposal['params']}, and its receipt is {payout.receipt}"
        elif payout.status != "held" and paid[key]:
            yield "unasked", f"{key} is {payout.status}, and its bank paid it"


def _governance(journal, evidence):
    """The policy releases every credit. A payout whose evidence is stale on arrival is denied unreleased."""
    released = journal.credits.keys() | evidence.sends.keys()
    reserved = sum(key in released and status not in ("refused", "denied") for key, status in evidence.statuses.items())
    if evidence.spent != reserved:
        yield "wrong_budget", f"the budget counts {evidence.spent}, and {reserved} intents are released and not refused"
    stages, stopped = defaultdict(list), False
    for key, stage in evidence.stages:
        if stage.startswith("KILL_SWITCH"):
            stopped = stage == "KILL_SWITCH_ON"
        elif stage != "DISPATCHING":
            stages[key].append(stage)
        elif stopped:
            yield "sent_while_stopped", f"{key} was dispatched with the kill switch on"
    for key, status in evidence.statuses.items():
        due = ["RELEASED"] * (key in released) + _OUTCOME_STAGES.get(status, [])
        if stages[key] != due:
            yield "wrong_audit", f"{key} is {status}, and its audit has {stages[key]}, not {due}"


def _steps(steps, evidence):
    committed = {key: step for key, step in steps.items() if key in evidence.committed_steps}
    for key, step in steps.items():
        if step.confirmed < inf and key not in committed:
            yield "lost", f"the commit of {key} was confirmed, and the database does not have it"
        if step.rolled_back and key in committed:
            yield "unasked", f"{key} was rolled back, and the database has it"
    for topic in evidence.topics.keys() - {REQUESTS, RECEIPTS}:
        sent = {key: step.data for key, step in committed.items() if step.topic == topic}
        yield from _topic(topic, evidence, steps, sent, copies_may_differ=True)

    consumed = {key: step.data for key, step in committed.items() if step.topic == TOPIC}
    outcomes = {key: "refused" if data["refuse"] else "applied" for key, data in consumed.items()}
    yield from _exactly_once("the steps' inbox", outcomes, evidence.step_outcomes.items(), differing="wrong_outcome")
    effects = {key: data["value"] for key, data in consumed.items() if not data["refuse"]}
    yield from _exactly_once(
        "the handled steps", effects, [(key, value) for key, _, value, _ in evidence.handled_steps]
    )
    lanes = defaultdict(list)
    for key, lane, _, attempt in evidence.handled_steps:
        lanes[lane].append(key)
        if key in consumed and attempt <= consumed[key]["failures"]:
            yield "unasked", f"attempt {attempt} of {key} failed, and its write was kept"
    for lane, keys in lanes.items():
        yield from _in_order("handled_out_of_order", lane, keys, steps)


def _topic(topic, evidence, sent, expected, *, differing="altered", copies_may_differ=False):
    """Each expected message is there at least once, nothing else is, and first deliveries are in order."""
    copies = defaultdict(dict)
    for (kafka_key, partition), records in evidence.topics[topic].items():
        for key, data in records:
            copies[kafka_key, key].setdefault(partition, []).append(data)
    firsts = []
    for (_, key), by_partition in copies.items():
        # Partitions have no order among them, so any partition's first copy may be the first delivery.
        candidates = [payloads[0] for payloads in by_partition.values()]
        first = expected[key] if expected.get(key) in candidates else candidates[0]
        firsts.append((key, first))
        for data in chain.from_iterable(by_partition.values()):
            if data != first and not copies_may_differ:
                yield differing, f"{key} is in {topic} as {first} and as {data}"
    for (kafka_key, partition), records in evidence.topics[topic].items():
        # A resend after a partition increase can arrive late in the other partition. The handled order covers it.
        keys = [key for key, _ in records if len(copies[kafka_key, key]) == 1]
        yield from _in_order("delivered_out_of_order", f"{topic}[{partition}], key {kafka_key}", keys, sent)
    yield from _exactly_once(topic, expected, firsts, differing=differing)


def _exactly_once(place, expected, found, *, differing="altered"):
    """An expected value of None means that nobody was told one."""
    seen = set()
    for key, value in found:
        if key in seen:
            yield "doubled", f"{key} is in {place} more than once"
        elif key not in expected:
            yield "unasked", f"{key} is in {place}, and was not committed or not reported as applied"
        elif expected[key] not in (None, value):
            yield differing, f"{key} is in {place} as {value}, not {expected[key]}"
        seen.add(key)
    for key in expected:
        if key not in seen:
            yield "lost", f"{key} is missing from {place}"


def _in_order(kind, place, keys, sent):
    """A must come before B if it was confirmed before B began, or came earlier in the same request."""
    newest, last_of_request = None, {}
    for this in (sent[key] for key in dict.fromkeys(keys) if key in sent):
        sibling = last_of_request.get(this.began, this)
        if sibling.number > this.number:
            yield kind, f"{sibling.key} overtook {this.key} of the same transaction in {place}"
        elif newest is not None and newest.began > this.confirmed:
            yield kind, f"{newest.key} overtook {this.key} in {place}"
        last_of_request[this.began] = this
        if newest is None or this.began > newest.began:
            newest = this
