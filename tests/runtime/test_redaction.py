import copy
import json
import random
from decimal import Decimal
from uuid import UUID

import pytest

from counterfoil.runtime import describe, redact, redact_text
from tests.support.shop import billing, deliver, order, prepare

CARD = 4111111111111111
API_KEY = "cf_" + "Ab3-_x" * 7 + "Z"

FOUND = {
    "[email]": ["bob@example.com", "Bob.O+tag@mail.example.co.uk", "jörg@müller.de", f"{CARD}@example.com"],
    "[phone]": [
        *("+14155552671", "+44 20 7946 0958", "+1 (415) 555-2671", "+49 (0)30 1234567", "+4222222222222"),
        *("(415) 555-2671", "415-555-2671", "415.555.2671", "020 7946 0958", "06 12 34 56 78", "07700 900123"),
    ],
    "[card]": [
        *(str(CARD), "4111 1111 1111 1111", "5555-5555-5555-4444", "2223003122003222", "4222222222222"),
        *("378282246310005", "3782 822463 10005", "3056 930902 5904", "6205 5000 0000 0000 004"),
    ],
    "[iban]": [
        *("DE89370400440532013000", "DE89 3704 0044 0532 0130 00", "de89370400440532013000", "NO9386011117947"),
        *("GB82 WEST 1234 5698 7654 32", "BE68 5390 0754 7034", "MT84MALT011000012345MTLCAST001S"),
    ],
    "[ssn]": ["078-05-1120", "078 05 1120"],
    "[api key]": [API_KEY],
}
KEPT = [
    *("refund-42-v1", "order 8842", "credit-0000123456", "account-00042", "127.0.0.1:5432", "192.168.100.200:9092"),
    *("2026-01-05", "2026-01-05T17:39:00.123456+02:00", "2026-01-05 07:39:00 +0200", "2026-01-05 12345678"),
    *("4111111111111112", "DE88370400440532013000", "1,234,567.89", "model@20260105", "cf_region", "", "é\ud800"),
    # Each of these holds digits that pass Luhn's check, or the IBAN's.
    *(f"{CARD}abcdefabcdefabcd", "41111111-1111-1111-8abc-abcdefabcdef", "abcdefab-cdef-4abc-4111-111111111111"),
    *(f"key_{CARD}", f"mcp:credit:abcdefab{CARD}abcdefab", f"0.{CARD}", "1767634740003", "20260105173909"),
]


@pytest.mark.parametrize(("marker", "found"), [(marker, each) for marker in FOUND for each in FOUND[marker]])
def test_a_detector_takes_what_it_finds_and_leaves_the_rest(marker, found):
    for sentence in ("{}", "send it to {} from order 8842", "Key (a)=({}) exists.", "'{0}',\n{0}.", "id:{}"):
        assert redact_text(sentence.format(found)) == sentence.format(marker)
    assert redact({"note": [found], found: 1}) == {"note": [marker], marker: 1}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("4111 1111 1111 1111 12/29", "[card] 12/29"),
        ("order 8844 4111 1111 1111 1111", "order 8844 [card]"),
        (f"card{CARD}exp", "card[card]exp"),
        ("+14155552671 4111 1111 1111 1111", "[phone]"),
        ("host=db password=hunter2 port=1", "host=db password=[redacted] port=1"),
        ("API_KEY = 'two words';a=b", "API_KEY = [redacted];a=b"),
        ("a@example.com+b@example.com", "[email]"),
        (f"{'a' * 32} {CARD} 078-05-1120", f"{'a' * 32} [card] [ssn]"),
    ],
)
def test_a_neighbour_hides_nothing(text, expected):
    assert redact_text(text) == expected


@pytest.mark.parametrize("text", KEPT)
def test_what_operators_need_survives(text):
    assert redact({"note": text, text: 1}) == {"note": text, text: 1}


def test_no_random_id_is_mistaken():
    chance = random.Random(5)
    # Mostly digits, as the unlucky ones are.
    ids = [UUID("".join(chance.choices("0123456789" * 4 + "abcdef", k=32))) for _ in range(5000)]
    texts = [text for id in ids for text in (id.hex, f"refund-{id}", f"intent {id.hex} of {str(id).upper()}")]
    assert redact(texts) == texts


@pytest.mark.parametrize(
    "name",
    [
        *("password", "PASSWORD", "userPassword2", "pass_word", "token", "accessToken", "refresh_tokens", "TOKENVALUE"),
        *(
            "client-secret",
            "api_key",
            "X-API-Key",
            "APIKey",
            "Authorization",
            "credentials",
            "Set-Cookie",
            "cvv",
            "CVC2",
        ),
        *(
            "card_number",
            "cardNo",
            "iban",
            "payeeIBAN",
            "ssn",
            "customer.ssn",
            "e-mail",
            "emails",
            "phoneNumber",
            "pin",
        ),
    ],
)
def test_a_sensitive_field_loses_its_whole_value(name):
    assert redact({"supplier": [{name: {"any": ["thing"]}, "id": 7}]}) == {"supplier": [{name: "[redacted]", "id": 7}]}


def test_ordinary_fields_keep_their_values():
    names = "key account max_tokens maxTokens tokenizer business_name className shipping company author idempotency_key"
    values = ["text", 1, 2.5, Decimal("2.50"), Decimal("Infinity"), True, None, {}, []]
    document = dict.fromkeys(names.split(), values)
    assert repr(redact(document)) == repr(document)


def test_a_number_is_a_card_unless_it_is_an_amount():
    assert redact([CARD, float(CARD), Decimal(CARD), CARD + 1, 10**5000]) == [*["[card]"] * 3, CARD + 1, 10**5000]
    assert redact(Decimal("NaN")).is_nan()
    amounts = {"amount_minor": CARD, "parts_minor": [CARD]}
    assert redact(amounts) == amounts
    assert redact({"a_minor": {"number": CARD}, "b_minor": str(CARD)}) == {
        "a_minor": {"number": "[card]"},
        "b_minor": "[card]",
    }


def test_names_that_become_one_marker_keep_their_own_values():
    redacted = redact({"[card] #3": 1, str(CARD): 2, "5555555555554444": 3, "[card]": 4})
    assert list(redacted.values()) == [1, 2, 3, 4]
    assert all(name.startswith("[card]") for name in redacted)


def test_the_argument_is_neither_changed_nor_shared():
    document = {"to": [{"note": "bob@example.com", "token": "t"}], "clean": {"list": [1]}}
    before = copy.deepcopy(document)
    redact(document)["clean"]["list"].append(2)
    assert document == before


def test_what_cannot_be_inspected_is_left_out():
    assert redact({"raw": b"bob@example.com"}) == {"raw": "[redacted]"}
    for wrap in (lambda inner: [inner], lambda inner: {"in": inner}):
        document = "bob@example.com"
        for _ in range(10_000):
            document = wrap(document)
        assert json.dumps(redact(document)).strip('[]{}":in ') == "redacted"


@pytest.mark.parametrize("unit", ["a", "A", "1", "a.", "a@", "@a.", "a@a-", "1 ", "+1", "4111 ", "cf_", "ab12"])
def test_two_megabytes_of_near_misses_are_read_to_the_end(unit):
    """A pattern that backtracks would need hours."""
    assert redact_text(unit * (2_000_000 // len(unit)) + " , bob@example.com").endswith(" , [email]")


def test_an_error_is_redacted_before_it_is_cut():
    assert describe(ValueError(f"{'x' * 289} {CARD}")) == f"ValueError: {'x' * 289} [card]"


async def test_a_consumer_logs_no_personal_data_from_an_identity(engine, settings, caplog):
    await prepare(engine, settings)
    identity = {"operation": f"refund {CARD}", "tenant": "bob@example.com"}
    await deliver(engine, settings, billing, order("a", 1, **identity), order("a", 2, **identity))
    assert "'refund [card]' of '[email]' arrived again" in caplog.text
