import json
from collections import defaultdict
from contextlib import suppress

import pytest
from aiokafka.errors import KafkaError

from counterfoil.consumers import running
from counterfoil.consumers.admin import replay
from counterfoil.consumers.effects import SEND_LOG_TOPIC, open_desk
from counterfoil.gateway import Actions
from counterfoil.runtime import TopicError, ensure_topics
from counterfoil.system import migrate, verify
from counterfoil.system.doctor import examine
from counterfoil.system.needs import needs_of
from tests.managed.secured import allow, changed
from tests.support import bank
from tests.support.kafka import publish, read_topic
from tests.support.ordering import make_history, make_projection, wait_for_numbers
from tests.support.processes import command
from tests.support.sending import commit, orders
from tests.support.services import served
from tests.support.shop import billing, caught_up, effects, finish, order, prepare, recorder, rows
from tests.support.waiting import eventually


async def grant(administrator, needs, but=None):
    for acl in needs.acls:
        if (acl.resource, acl.operation) != but:
            await allow(administrator, acl.resource, acl.name, acl.operation)


async def test_relay_and_consumer_keep_order_across_topics_without_transactional_id_acl(
    app, administrator, engine, caplog
):
    projection = make_projection()
    await grant(administrator, needs_of(app, [projection], projection.topics))
    await prepare(engine, administrator, projection)
    await commit(engine, make_history("a", range(40)))
    async with running(projection, settings=app):
        assert await wait_for_numbers(engine, 40) == {"a": list(range(40))}
    assert "TransactionalIdAuthorizationFailed" in caplog.text


async def test_exactly_what_topics_lists_runs_the_pipeline(app, administrator, engine):
    arguments = "gateway", "ledger", "tests.support.shop:billing", "--topic", "orders", "--json"
    listed = json.loads((await command(app, "topics", *arguments)).stdout)
    prefix = app.topic_prefix
    topics = ["answers", "credit.receipts", "credit.requested", "orders"]
    assert [topic["name"] for topic in listed["topics"]] == [prefix + topic for topic in topics]
    assert {(acl["operation"], acl["name"].removeprefix(prefix)) for acl in listed["acls"]} == {
        *(("Read", name) for name in ("billing", "gateway", "ledger", *topics)),
        *(("Write", name) for name in topics),
    }
    for acl in listed["acls"]:
        await allow(administrator, **acl)
    with pytest.raises(TopicError, match=r"no right to create.*--no-topics"):
        await migrate(app)

    await ensure_topics(administrator, topics)
    await prepare(engine, app)
    async with served(app) as acme, running(billing, settings=app):
        await acme.open()
        assert (await acme.credit("k"))["status"] == "fulfilled"
        await commit(engine, orders("a", 1))
        await eventually(lambda: effects(engine))
        await caught_up(engine, app)
    assert (await finish(replay(billing, engine, app))).tally.duplicate == 1
    assert (await verify(app)).violations == []

    findings = await examine(app)
    assert not [each for each in findings if each.level == "failure"]
    assert {each.check for each in findings if each.level == "unchecked"} == {"configs", "write"}
    await allow(administrator, "topic", prefix, "DescribeConfigs", prefixed=True)
    assert {each.check for each in await examine(app) if each.level == "unchecked"} == {"write"}


async def test_a_projection_needs_no_right_to_write(app, administrator, engine):
    projection = recorder(projection=True)
    needs = needs_of(app, [projection])
    assert {acl.operation for acl in needs.acls} == {"Read"}
    await grant(administrator, needs)
    await prepare(engine, administrator)
    await publish(administrator, "orders", order("a", 1))
    async with running(projection, settings=app) as supervisor:
        await caught_up(engine, app)
        await supervisor.ready()
    assert await effects(engine) == ["a-1"]


@pytest.mark.parametrize(("lacking", "check"), [(("group", "Read"), "group"), (("topic", "Read"), "topic")])
async def test_a_missing_right_is_named(app, administrator, engine, lacking, check):
    await grant(administrator, needs_of(app, [billing]), but=lacking)
    await prepare(engine, administrator)
    async with running(billing, settings=app) as supervisor:

        async def named():
            return "`counterfoil topics`" in supervisor.problems.get("billing", "")

        await eventually(named)
    assert [each.check for each in await examine(app, [billing]) if each.level == "failure"] == [check]


async def test_relay_needs_no_acl_for_groups_of_its_database(app, administrator, engine):
    await migrate(administrator, [billing])
    await grant(administrator, needs_of(app, topics=["orders"]))
    await commit(engine, orders("a", 1))
    async with running(settings=app):
        await eventually(lambda: read_topic(administrator, "orders"))


async def test_effect_is_claimed_only_with_send_log_acls_that_topics_lists(app, administrator, engine):
    needs = needs_of(app, [bank.bank])
    await migrate(administrator, [bank.bank])
    await grant(administrator, needs, but=("topic", "Write"))
    effect_id = await bank.scheduled(engine, bank.SlowPayout())
    async with open_desk(app) as desk:

        async def is_send_cancelled():
            with suppress(KafkaError, TopicError, TimeoutError):
                assert await desk.claim(["payout.slow"], 1, "worker") == []
            return "NOT_SENT" in await bank.stages(engine, effect_id)

        async def claim_tasks():
            # Kafka applies a new ACL asynchronously.
            with suppress(KafkaError, TimeoutError):
                return await desk.claim(["payout.slow"], 1, "worker")

        await eventually(is_send_cancelled)
        await grant(administrator, needs)
        assert [task.kind for task in await eventually(claim_tasks)] == ["call"]
    assert await read_topic(administrator, SEND_LOG_TOPIC)
    await rows(engine, "UPDATE counterfoil.send_log SET next_offset = 0")
    async with open_desk(app) as desk:
        await desk.send_log.find_lost_events()
    assert await rows(engine, "SELECT next_offset > 0 FROM counterfoil.send_log") == [(True,)]


async def test_doctor_fails_when_an_idempotent_producer_cannot_start(app, administrator, engine):
    # A Write ACL on any topic authorizes a producer, and the other tests leave such ACLs for the user `app`.
    settings = changed(app, kafka_sasl_mechanism="PLAIN", kafka_username="reader")
    for resource in ("topic", "group"):
        await allow(administrator, resource, app.topic_prefix, "Read", prefixed=True, user="reader")
    await prepare(engine, administrator)
    (failure,) = [finding for finding in await examine(settings, [billing]) if finding.level == "failure"]
    assert failure.check == "producer"
    assert "ClusterAuthorizationFailed" in failure.detail
    assert "WriteDataIdempotently" in failure.fix


async def test_topics_prints_an_msk_iam_policy(settings):
    account, cluster = "arn:aws:kafka:eu-west-1:123456789012", "shop/abcd-1"
    arguments = "topics", "tests.support.shop:billing", "--msk-iam"
    policy = json.loads((await command(settings, *arguments, f"{account}:cluster/{cluster}")).stdout)
    actions = defaultdict(set)
    for statement in policy["Statement"]:
        for resource in statement["Resource"]:
            actions[resource] |= {action.removeprefix("kafka-cluster:") for action in statement["Action"]}
    describe, topic_prefix = {"DescribeTopic", "DescribeTopicDynamicConfiguration"}, settings.topic_prefix
    assert actions == {
        f"{account}:cluster/{cluster}": {"Connect", "WriteDataIdempotently"},
        f"{account}:topic/{cluster}/{topic_prefix}orders": describe | {"ReadData"},
        f"{account}:topic/{cluster}/{topic_prefix}answers": describe | {"ReadData", "WriteData"},
        f"{account}:group/{cluster}/{settings.group_prefix}billing": {"DescribeGroup", "AlterGroup"},
        f"{account}:transactional-id/{cluster}/{settings.group_prefix}relay.*": {
            "DescribeTransactionalId",
            "AlterTransactionalId",
        },
    }
    assert "cluster ARN must look like" in (await command(settings, *arguments, "shop", code=1)).stderr


def test_an_external_action_only_writes_its_receipts(settings):
    needs = needs_of(settings, actions=Actions([bank.pay_out]))
    assert [acl.operation for acl in needs.acls if acl.name.endswith("payout.receipts")] == ["Write"]
