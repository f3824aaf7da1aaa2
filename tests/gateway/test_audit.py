import json

import asyncpg
import pytest
from pydantic import BaseModel

from counterfoil.contracts import ContractError
from counterfoil.gateway import Actions, Facts, action
from tests.support.kafka import data, header, read_topic
from tests.support.notes import NoteSent
from tests.support.processes import command
from tests.support.services import item, params, served, sql

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


async def test_postgresql_itself_refuses_to_change_an_intent_or_the_audit(shared, acme):
    id = (await acme.credit("k"))["id"]
    changes = "params = '{}'", "amount_minor = 1", "evidence = '[]'", "status = 'pending'", "receipt = NULL"
    for statement in [
        *(f"UPDATE gateway.intents SET {change} WHERE id = '{id}'" for change in changes),
        "UPDATE gateway.audit SET actor = 'nobody'",
        *(
            f"{verb} gateway.{table}"
            for verb in ("DELETE FROM", "TRUNCATE")
            for table in ("intents", "audit", "policies")
        ),
    ]:
        with pytest.raises(asyncpg.IntegrityConstraintViolationError, match="is refused"):
            await sql(shared, statement)


async def test_a_trace_runs_from_request_to_receipt_under_the_callers_trace_id(shared, acme):
    body = {"action": "credit", "params": params(), "model": "m-1", "prompt_revision": "r7"}
    intent = await acme.outcome(
        (await acme.submit("k", body, traceparent=f"00-{TRACE}-00f067aa0ba902b7-01")).json()["id"]
    )
    assert (intent["trace_id"], intent["model"], intent["prompt_revision"]) == (TRACE, "m-1", "r7")
    await acme.propose("k")
    await acme.propose("k", amount_minor=1)
    stages = ["REQUEST_RECEIVED", "VALIDATED", "POLICY_DECIDED", "RELEASED", "SUCCEEDED", "REPEATED", "KEY_REUSED"]
    assert await acme.stages(TRACE) == stages
    for name in (TRACE, intent["id"], "k"):
        printed = json.loads((await command(shared, "trace", name, "--tenant", acme.name, "--json")).stdout)
        assert [each["stage"] for each in printed["stages"]] == stages
    assert "POLICY_DECIDED" in (await command(shared, "trace", intent["id"])).stdout


async def test_a_validation_failure_is_recorded_although_nothing_else_is(shared, acme):
    single = (await acme.propose("k", amount_minor="25")).json()
    batched = (await acme.batch([item("b", currency="eur")])).json()["results"][0]["problem"]
    for problem, field in [(single, "amount_minor"), (batched, "currency")]:
        received, failed = await acme.trace(problem["trace_id"])
        assert (received["detail"]["input"]["action"], failed["stage"]) == ("credit", "VALIDATION_FAILED")
        assert field in failed["detail"]["fault"]
    assert (await acme.get("/v1/intents")).json() == {"intents": []}


async def test_input_values_are_omitted_from_the_audit_and_whole_in_the_message(shared, acme):
    private = ["ada@example.com", "4111 1111 1111 1111", "DE89370400440532013000", "078-05-1120", "+44 20 7946 0958"]
    extra = {"supplier": {"credentials": {"token": "hunter2"}}, "lines": [{"text": f"to {each}."} for each in private]}
    personal = {"full_name": "Ada King", "address": "12 Elm Row", "date_of_birth": "1815-12-10", "memo": "pw: hunter3"}
    extra |= personal | {"odd": "a\0b"}
    private += personal.values()
    body = {"action": "send_note", "params": {"to": acme.name, "extra": extra}, "reference": private[0]}
    body["evidence"] = [{"name": "password", "value": "hunter2"}]
    await acme.submit(private[0], body)
    await acme.submit(private[0], body | {"reference": private[1]})
    await acme.submit("invalid", body | {private[2]: 1})
    audited = str(await sql(shared, "SELECT audit::text FROM gateway.audit WHERE tenant = $1", acme.name))
    assert audited.count("params.extra") == 3 and not [each for each in [*private, "hunter2"] if each in audited]
    records = []
    while not [record for record in records if header(record, "ce_tenant") == acme.name]:
        records = await read_topic(shared, "note.sent", len(records) + 1)
    assert {"to": acme.name, "extra": extra} in map(data, records)


async def test_audit_stores_facts_field_names_and_digest(acme):
    details = []
    for key, reference in (("a", "Ada King"), ("b", "Ada King"), ("c", "Grace Hopper")):
        intent = (await acme.propose(key, reference=reference)).json()
        details.append((await acme.trace(intent["id"]))[0]["detail"])
    digests = [detail.pop("digest") for detail in details]
    assert digests[0] == digests[1] != digests[2]
    assert details[0] == {
        "key": "a",
        "input": {"action": "credit", "account": "alice", "amount_minor": 2500, "currency": "EUR"},
        "fields": ["action", "params", *(f"params.{name}" for name in params(reference=None))],
    }


async def test_a_change_that_cannot_be_audited_does_not_happen(settings):
    async with served(settings, ["gateway"], relay=False) as acme:
        await sql(settings, "ALTER TABLE gateway.audit ADD CHECK (stage <> 'RELEASED')")
        assert (await acme.propose("k")).status_code == 500
    for table in ("gateway.intents", "gateway.audit", "counterfoil.outbox"):
        assert await sql(settings, f"TABLE {table}") == []


class Payroll(BaseModel):
    hours_by_name: dict[str, int]


@action(group="payroll", facts=lambda payroll: Facts())
def send_payroll(payroll: Payroll) -> NoteSent:
    """Send the payroll."""
    raise ContractError(f"no bank account for {', '.join(payroll.hours_by_name)}")


async def test_validation_failure_stores_no_exception_text_or_mapping_key_in_audit(settings):
    async with served(settings, ["gateway"], actions=Actions([send_payroll])) as acme:
        faults = []
        for hours in (8, "eight"):
            body = {"action": "send_payroll", "params": {"hours_by_name": {"Ada King": hours}}}
            problem = (await acme.submit("k", body)).json()
            assert "Ada King" in problem["detail"]
            faults.append((await acme.trace(problem["trace_id"]))[-1]["detail"]["fault"])
    assert faults == ["params: ContractError", "params.hours_by_name: int_type"]
