"""Topic creation on a broker that rejects a config. An invalid value causes the rejection here."""

import pytest
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from counterfoil.runtime import TopicError, ensure_topics, kafka_topic_configs, open_admin
from counterfoil.runtime import kafka as kafka_module
from tests.managed.secured import allow


@pytest.fixture(autouse=True)
def rejected_configs(monkeypatch):
    configs = kafka_module.topic_configs(1) | {"unclean.leader.election.enable": "invalid", "retention.ms": "invalid"}
    monkeypatch.setattr(kafka_module, "topic_configs", lambda replicas: configs)


async def topic_exists(settings):
    async with open_admin(settings) as admin:
        return settings.topic_prefix + "orders" in await admin.list_topics()


async def test_rejected_configs_are_omitted_when_their_effective_values_are_safe(administrator):
    name = administrator.topic_prefix + "orders"
    assert await ensure_topics(administrator, ["orders"]) == [name]
    async with open_admin(administrator) as admin:
        (response,) = await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, name)])
    dynamic_topic_config = 1
    overrides = {entry[0] for entry in response.resources[0][4] if entry[3] == dynamic_topic_config}
    assert overrides == {"cleanup.policy", "min.insync.replicas", "retention.bytes"}


async def test_topic_is_not_created_when_an_effective_value_is_unsafe(administrator, monkeypatch):
    monkeypatch.setattr(kafka_topic_configs, "MIN_RETENTION_MS", 8 * 86_400_000)
    with pytest.raises(TopicError, match=r"rejects retention\.ms=.*effective value 604800000 can lose messages"):
        await ensure_topics(administrator, ["orders"])
    assert not await topic_exists(administrator)


async def test_topic_is_not_created_when_effective_values_cannot_be_read(administrator, app):
    await allow(administrator, "topic", app.topic_prefix, "Create", prefixed=True)
    with pytest.raises(TopicError, match="needs DescribeConfigs"):
        await ensure_topics(app, ["orders"])
    assert not await topic_exists(administrator)
