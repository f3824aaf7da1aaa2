"""Runs the example of docs/managed.md as it is written."""

import re
import runpy

import pytest
from faststream import TestApp

from counterfoil.consumers import running
from counterfoil.consumers.workers import live, ordered_reader
from counterfoil.runtime import SettingsError, ensure_topics
from tests.managed.secured import PASSWORD, allow, changed
from tests.support.kafka import event, publish, read_topic
from tests.support.processes import ROOT
from tests.support.shop import billing, rows
from tests.support.waiting import eventually


async def test_an_existing_app_lends_its_connection_and_is_not_disturbed(
    app, administrator, engine, tmp_path, monkeypatch, capsys, caplog
):
    page = (ROOT / "docs/managed.md").read_text().partition("## An existing FastStream app")[2]
    (tmp_path / "app.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    for name, value in {
        "KAFKA_SERVERS": app.kafka_bootstrap,
        "KAFKA_PASSWORD": PASSWORD,
        "SSL_CERT_FILE": str(app.kafka_ca_file),
        "COUNTERFOIL_DATABASE_URL": app.database_url.get_secret_value(),
        "COUNTERFOIL_TOPIC_PREFIX": app.topic_prefix,
        "COUNTERFOIL_GROUP_PREFIX": app.group_prefix,
    }.items():
        monkeypatch.setenv(name, value)
    for resource in ("topic", "group"):
        await allow(administrator, resource, app.topic_prefix, "All", prefixed=True)
        await allow(administrator, resource, "pings", "All")
    await ensure_topics(changed(administrator, topic_prefix=""), ["pings"])
    await ensure_topics(administrator, ["order.placed", "order.billed"])
    await rows(engine, "CREATE TABLE invoices (customer text)")
    example = runpy.run_path(tmp_path / "app.py")
    broker = example["broker"]

    async def both_work(customer, count):
        placed = event("order.placed", customer, {"customer": customer}, key=customer)
        await publish(administrator, "order.placed", placed, placed)
        await read_topic(administrator, "order.billed", count)
        await broker.publish(customer, "pings")

        async def pinged():
            return f"ping from {customer}" in capsys.readouterr().out

        await eventually(pinged)

    async def stuck(*_):
        monkeypatch.setattr(ordered_reader, "fetch", fetch)
        raise live.ConsumerStalledError("as if nothing arrived")

    async def noticed():
        return "ConsumerStalledError" in caplog.text

    fetch = ordered_reader.fetch
    async with TestApp(example["app"]):
        (theirs,) = broker.subscribers
        client = theirs.consumer
        await both_work("ann", 2)
        monkeypatch.setattr(ordered_reader, "fetch", stuck)
        await eventually(noticed)
        await both_work("bob", 4)
        assert (list(broker.subscribers), theirs.consumer) == ([theirs], client)
    assert await rows(engine, "TABLE invoices ORDER BY 1") == [("ann",), ("bob",)]


async def test_another_kind_of_broker_is_refused(settings):
    with pytest.raises(SettingsError, match=r"must be a faststream\.kafka\.KafkaBroker"):
        async with running(billing, settings=settings, broker=object()):
            pass
