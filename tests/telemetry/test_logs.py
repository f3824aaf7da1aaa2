import json
import re
from urllib.parse import urlsplit

import pytest

from counterfoil.consumers import running
from counterfoil.runtime import Supervisor, Worker
from tests.support.kafka import publish
from tests.support.processes import command, counterfoil_process
from tests.support.shop import caught_up, order, prepare, rows
from tests.telemetry.app import billing
from tests.telemetry.reading import MARK, traceparent

FORGED = "x\n2030-01-01 00:00:00,000 ERROR forged\r\x1b[2J\u2028{}"


@pytest.fixture
async def log(request, engine, settings, tmp_path, monkeypatch):
    """Of `counterfoil run`, through every way in which a message can fail."""
    monkeypatch.setenv("COUNTERFOIL_LOG_FORMAT", request.param)
    await prepare(engine, settings)
    events = [
        order("a", 1, f"raise {MARK}", operation="refund for bob@example.com"),
        order("b", 1, f"sql {MARK}"),
        order("c", 1, f"refuse {MARK}"),
        order("c", 1, f"other {MARK}"),
        order("d", 1) | {"value": f'{{"number": "{MARK}"}}'.encode()},
        order("e", 1) | {"value": MARK.encode(), "headers": [("authorization", MARK.encode())]},
        order(FORGED, 1, f"log {MARK}", operation="logged"),
    ]
    for number, event in enumerate(events, 1):
        event["headers"] += [("traceparent", traceparent(number).encode()), ("tracestate", MARK.encode())]
    await publish(settings, "orders", *events)
    with counterfoil_process(settings, tmp_path, "run", "tests.telemetry.app:billing") as child:
        await caught_up(engine, settings)
    text = child.log.read_bytes().decode()
    for secret in (MARK, MARK.encode().hex(), "bob@", urlsplit(settings.database_url.get_secret_value()).password):
        assert secret not in text
    return text


@pytest.mark.parametrize("log", ["json"], indirect=True)
def test_json_records_carry_the_identity_and_the_trace(log):
    records = [json.loads(line) for line in log.splitlines()]
    by_trace = {int(each["trace_id"], 16): each for each in records if "trace_id" in each}
    assert by_trace.keys() == {1, 2, 3, 4, 5, 6, 7}
    identity = {"consumer": "billing", "tenant": "acme", "type": "order"}
    assert by_trace[1].items() >= (identity | {"operation": "refund for [email]", "level": "WARNING"}).items()
    assert by_trace[1]["message"].endswith("is a dead letter after attempt 2: ValueError")
    assert by_trace[7].items() >= (identity | {"operation": "logged", "logger": "shop", "error": "ValueError"}).items()
    assert by_trace[7]["message"] == f"about {FORGED}" and "in bill" in by_trace[7]["stack"]
    assert "tenant" not in next(each for each in records if each["message"] == "relay is active")


@pytest.mark.parametrize("log", ["text"], indirect=True)
def test_a_users_text_cannot_pass_for_a_record(log):
    assert all(re.match(r"[\d-]+ [\d:,]+ [A-Z]+ [\w.]+: |    \| ", line) for line in log.splitlines())
    assert "\n    | 2030-01-01 00:00:00,000 ERROR forged\\r\\x1b[2J\\u2028{} consumer='billing'" in log
    assert f"operation='b-1' trace_id='{2:032x}'" in log


async def test_a_failed_step_is_logged_without_text_that_can_quote_a_payload(engine, settings, caplog):
    class Casting(Worker):
        name = "casting"

        async def step(self):
            await rows(engine, f"SELECT '{MARK}'::integer")

    await prepare(engine, settings)
    await publish(settings, "orders", order("a", 1, f"deadlock {MARK}"))
    async with running(billing, settings=settings), Supervisor([Casting()]):
        await caught_up(engine, settings)
    assert MARK not in caplog.text
    assert "aborted its transaction, which will be repeated: RuntimeError" in caplog.text
    assert re.search(r"casting will try again after \w+: SQLSTATE 22P02", caplog.text)


async def test_an_unknown_format_is_an_error(settings, monkeypatch):
    monkeypatch.setenv("COUNTERFOIL_LOG_FORMAT", "xml")
    failed = await command(settings, "relay", code=1)
    assert failed.stderr == "error: COUNTERFOIL_LOG_FORMAT: must be text or json\n"
