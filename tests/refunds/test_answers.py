"""What the provider makes of each of Stripe's answers."""

import json
import logging
import socket
import subprocess
import sys
import traceback
from datetime import UTC, datetime
from secrets import token_hex

import pytest
from pydantic import ValidationError

from counterfoil.consumers import Refused
from counterfoil.consumers.effects import Applied, Attempt, Failed, Indeterminate, Mismatch, NotSent, Pending
from counterfoil.refunds import Refund, provider, stripe_refunds
from counterfoil.refunds.accounts import read_max_per_second
from counterfoil.refunds.provider import StripeFault, look_up_refund, send_refund
from counterfoil.runtime import SettingsError


@pytest.fixture
async def opened(mock):
    async with stripe_refunds.lifespan():
        yield


def attempt(tenant="acme"):
    return Attempt(token_hex(16), 1, tenant, "k", datetime.now(UTC), datetime.now(UTC))


def of(charge, amount_minor=2500, currency="EUR", **fields):
    return Refund(charge=charge, amount_minor=amount_minor, currency=currency, **fields)


def error(status, type, code=None, **more):
    return {"status": status, "error": {"type": type, "code": code, "message": "no"}, **more}


@pytest.mark.parametrize(
    "step",
    [
        error(500, "api_error"),
        error(503, "api_error", headers={"Stripe-Should-Retry": "true"}),
        error(409, "invalid_request_error", "idempotency_key_in_use"),
        error(400, "idempotency_error"),
        error(400, "api_error"),
        error(400, "invalid_request_error", headers={"Stripe-Should-Retry": "true"}),
        {"status": 404},
        {"loseAnswer": True},
        {"made": {"status": "novel"}},
    ],
    ids=json.dumps,
)
async def test_anything_short_of_an_explicit_no_is_no_refusal_and_is_not_retried(mock, opened, step):
    mock.control(script=[step])
    with pytest.raises(StripeFault):
        await send_refund(of(mock.charge()), attempt())
    assert len(mock.posts()) == 1


@pytest.mark.parametrize(
    ("step", "code"),
    [
        (error(400, "invalid_request_error", "charge_disputed"), "charge_disputed"),
        (error(402, "card_error"), "card_error"),
    ],
)
async def test_an_explicit_no_is_a_refusal(mock, opened, step, code):
    mock.control(script=[step])
    with pytest.raises(Refused) as raised:
        await send_refund(of(mock.charge()), attempt())
    assert raised.value.code == code


@pytest.mark.parametrize(
    ("status", "expected"),
    [
        ("succeeded", Applied),
        ("pending", Pending),
        ("requires_action", Pending),
        ("failed", Failed),
        ("canceled", Failed),
    ],
)
async def test_only_succeeded_refund_is_applied(mock, opened, status, expected):
    mock.control(script=[{"made": {"status": status}}])
    refund, first_attempt = of(mock.charge()), attempt()
    outcomes = [await function(refund, first_attempt) for function in (send_refund, look_up_refund, send_refund)]
    assert ([type(outcome) for outcome in outcomes], len(mock.posts())) == ([expected] * 3, 1)


@pytest.mark.parametrize(
    "step",
    [
        error(429, "invalid_request_error", "rate_limit"),
        error(429, "invalid_request_error", "lock_timeout"),
        error(400, "invalid_request_error", "rate_limit"),
        error(401, "invalid_request_error"),
        error(403, "invalid_request_error"),
    ],
    ids=json.dumps,
)
async def test_request_rejected_before_execution_is_not_sent(mock, opened, step):
    mock.control(script=[step], readScript=[step])
    assert isinstance(await look_up_refund(of(mock.charge()), attempt()), NotSent)
    assert isinstance(await send_refund(of(mock.charge()), attempt()), NotSent)
    assert len(mock.posts()) == 1


@pytest.mark.parametrize("successful_read_count", [0, 1])
async def test_call_is_not_sent_when_read_before_post_fails(mock, opened, successful_read_count):
    mock.control(readScript=[{}] * successful_read_count + [error(500, "api_error")])
    assert isinstance(await send_refund(of(mock.charge()), attempt()), NotSent)
    assert mock.posts() == []


async def test_call_is_not_sent_when_read_before_post_times_out(mock, opened, monkeypatch):
    monkeypatch.setattr(provider, "READ_TIMEOUT_S", 0.1)
    mock.control(readScript=[{"hangs": True}])
    assert isinstance(await send_refund(of(mock.charge()), attempt()), NotSent)
    assert mock.posts() == []


async def test_request_is_not_sent_when_connection_is_refused(monkeypatch):
    with socket.socket() as bound_socket:
        # It never listens.
        bound_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv("COUNTERFOIL_STRIPE_API_BASE", f"http://127.0.0.1:{bound_socket.getsockname()[1]}")
        async with stripe_refunds.lifespan():
            assert isinstance(await look_up_refund(of("ch_1"), attempt()), NotSent)


@pytest.mark.parametrize(("amounts", "currency"), [([2499], "eur"), ([2500], "usd"), ([2500, 2500], "eur")])
async def test_refunds_with_our_key_and_other_values_are_a_mismatch(mock, opened, amounts, currency):
    refund, first_attempt = of(mock.charge(currency)), attempt()
    for amount in amounts:
        mock.create("refunds", charge=refund.charge, amount=amount, **{"metadata[counterfoil_key]": first_attempt.key})
    for function in (look_up_refund, send_refund):
        assert isinstance(await function(refund, first_attempt), Mismatch)
    assert mock.posts() == []


def create_charge(mock, fields):
    charge = mock.charge()
    mock.control(overrides={charge: fields})
    return charge


@pytest.mark.parametrize(
    ("charge_fields", "reverse_transfer", "code"),
    [
        ({"transfer": "tr_1"}, None, "transfer_choice_required"),
        ({"transfer_data": {"destination": "acct_1"}}, None, "transfer_choice_required"),
        ({"transfer_group": "order-1"}, None, "transfer_choice_required"),
        ({"transfer_group": "order-1"}, True, "no_transfer_to_reverse"),
        ({}, True, "no_transfer_to_reverse"),
    ],
)
async def test_refund_is_refused_without_valid_transfer_choice(mock, opened, charge_fields, reverse_transfer, code):
    with pytest.raises(Refused) as raised:
        await send_refund(of(create_charge(mock, charge_fields), reverse_transfer=reverse_transfer), attempt())
    assert (raised.value.code, mock.posts()) == (code, [])


@pytest.mark.parametrize(
    ("charge_fields", "reverse_transfer", "expected_param"),
    [({"transfer": "tr_1"}, True, "true"), ({"transfer": "tr_1"}, False, None), ({"transfer_group": "g"}, False, None)],
)
async def test_transfer_choice_reaches_stripe(mock, opened, charge_fields, reverse_transfer, expected_param):
    refund = of(create_charge(mock, charge_fields), reverse_transfer=reverse_transfer)
    assert isinstance(await send_refund(refund, attempt()), Applied)
    assert mock.control()["lastCreateParams"].get("reverse_transfer") == expected_param


def test_refund_without_transfer_choice_serializes_as_before_the_field_existed():
    assert of("ch_1").model_dump() == {"charge": "ch_1", "amount_minor": 2500, "currency": "EUR"}


@pytest.mark.parametrize("value", ["0", "nan", "inf", "fast"])
def test_invalid_rate_limit_is_rejected(monkeypatch, value):
    monkeypatch.setenv("COUNTERFOIL_STRIPE_MAX_PER_SECOND", value)
    with pytest.raises(SettingsError, match="COUNTERFOIL_STRIPE_MAX_PER_SECOND"):
        read_max_per_second()


@pytest.mark.parametrize(("currency", "sent"), [("EUR", 2500), ("JPY", 2500), ("ISK", 250_000), ("MGA", 25)])
async def test_amounts_reach_stripe_in_its_own_units(mock, opened, currency, sent):
    charge = mock.create("charges", amount=1_000_000, currency=currency, source="tok_visa")
    await send_refund(of(charge, 2500, currency), attempt())
    assert [each["amount"] for each in mock.refunds(charge)] == [sent]


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"currency": "MGA", "amount_minor": 2550}, "only whole MGA"),
        ({"currency": "UGX"}, "not certain"),
        ({"currency": "IQD"}, "not certain"),
        ({"charge": "pi_1"}, "pattern"),
        ({"charge": "ch_1/capture"}, "pattern"),
    ],
)
def test_what_would_take_a_guess_cannot_be_proposed(changes, complaint):
    with pytest.raises(ValidationError, match=complaint):
        of(**{"charge": "ch_1"} | changes)


async def test_a_look_up_reads_every_page_and_not_found_proves_nothing(mock, opened):
    refund, ours = of(mock.charge()), attempt()
    for _ in range(101):
        mock.create("refunds", charge=refund.charge, amount=1)
    assert isinstance(await look_up_refund(refund, ours), Indeterminate)
    made = await send_refund(refund, ours)
    for _ in range(101):
        mock.create("refunds", charge=refund.charge, amount=1)
    assert await look_up_refund(refund, ours) == made


async def test_each_tenant_calls_with_its_own_key_and_without_telemetry(mock, monkeypatch):
    keys = {"acme": mock.key, "globex": "sk_test_globex"}
    monkeypatch.setenv("COUNTERFOIL_STRIPE_KEYS", json.dumps(keys))
    async with stripe_refunds.lifespan():
        for tenant in keys:
            await send_refund(of(mock.charge()), attempt(tenant))
    assert [each["authorization"] for each in mock.posts()] == [f"Bearer {key}" for key in keys.values()]
    assert "telemetry" not in json.dumps(mock.control()["seen"])


@pytest.mark.parametrize("status", [400, 401, 500])
async def test_a_key_that_stripe_quotes_reaches_no_error_or_log(mock, opened, caplog, status):
    caplog.set_level(logging.DEBUG)
    mock.control(script=[{"status": status, "error": {"type": "invalid_request_error", "message": f"{mock.key}?"}}])
    try:
        text = (await send_refund(of(mock.charge()), attempt())).reason
    except (Refused, StripeFault) as raised:
        text = "".join(traceback.format_exception(raised))
    assert mock.key not in text + caplog.text


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[
            ("KEYS", each)
            for each in ("", "{}", "sk_test_hush", '{"acme": "pk_test_hush"}', '{"a": "sk_test_hush\\n"}')
        ],
        *[("API_BASE", each) for each in ("", "ftp://127.0.0.1", "http://hush@127.0.0.1")],
    ],
)
async def test_a_bad_setting_stops_the_start_and_is_named_but_not_quoted(monkeypatch, name, value):
    monkeypatch.setenv(f"COUNTERFOIL_STRIPE_{name}", value)
    with pytest.raises(SettingsError, match=f"COUNTERFOIL_STRIPE_{name}") as raised:
        async with stripe_refunds.lifespan():
            pass
    assert "hush" not in "".join(traceback.format_exception(raised.value))


def test_without_the_extra_the_error_gives_the_install_command():
    script = "import sys; sys.modules['stripe'] = None; import counterfoil.refunds"
    assert (
        'pip install ".[stripe]"'
        in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    )
