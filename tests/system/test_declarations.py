"""`migrate` and `doctor` name the declarations that a consumer lacks."""

from counterfoil.consumers import Consumer
from counterfoil.system import declarations, migrate
from counterfoil.system.doctor import examine
from tests.support.kafka import event, publish
from tests.support.shop import Order


def make_consumer(listener_options, **options):
    consumer = Consumer("billing", **options)

    @consumer.listener(**listener_options)
    async def observe_order(order: Order) -> None:
        pass

    return consumer


async def test_undeclared_types_and_answers_are_named_until_declared(settings, monkeypatch):
    monkeypatch.setattr(declarations, "SAMPLE_RECORD_COUNT", 2)
    declared = make_consumer({"answers": False}, ignores=["oldest", "newest"])
    await migrate(settings, [declared])
    types = ["oldest", "order", "unsampled", "order", "newest"]
    await publish(
        settings, "orders", *(event(type, "k", {"customer": "a", "number": 1}, partition=1) for type in types)
    )
    assert (await migrate(settings, [declared])).warnings == []

    undeclared = make_consumer({})
    type_warning, answer_warning = (await migrate(settings, [undeclared])).warnings
    assert "no listener for 'newest', 'oldest' on" in type_warning and "sample" in type_warning
    assert "observe_order" in answer_warning and "answers=True" in answer_warning
    for consumer, expected in ((declared, set()), (undeclared, {"types", "answers"})):
        findings = await examine(settings, [consumer])
        assert {finding.check for finding in findings if finding.level == "warning"} - {"replication"} == expected
