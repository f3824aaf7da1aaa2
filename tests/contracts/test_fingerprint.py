import json
from hashlib import sha256

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from counterfoil.contracts import Unreadable, fingerprint, operation_id, same_payload
from counterfoil.contracts.fingerprint import fingerprint_unreadable, raw_fingerprint

documents = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=4), inner, max_size=4),
    max_leaves=10,
)
seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)


@pytest.mark.parametrize(
    ("sent", "canonical"),
    [
        (
            '{ "currency": "EUR", "amount_minor": 2500, "account": "a" }',
            '{"account":"a","amount_minor":2500,"currency":"EUR"}',
        ),
        ('{"b":[{"z":null,"y":true}],"a":"\\u00e9\\/\\u000a"}', '{"a":"é/\\n","b":[{"y":true,"z":null}]}'),
        ("[25.0, 2.5e1, 25.10, -0.0, 1E-3, 1e50]", "[25,25,251e-1,0,1e-3,1e50]"),
    ],
)
def test_the_canonical_form_is_pinned(sent, canonical):
    assert fingerprint(sent.encode()) == sha256(canonical.encode()).digest()


def test_the_operation_id_is_pinned():
    expected = sha256(b"ledger\nacme\ncredit.requested\nrefund-42-v1").hexdigest()[:32]
    assert operation_id("ledger", "acme", "credit.requested", "refund-42-v1") == expected


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (b"100000000000000000000000001", b"100000000000000000000000002"),
        (b"0.10000000000000000000000000000001", b"0.10000000000000000000000000000002"),
        (b"1", b'"1"'),
        (b"1", b"true"),
        (b"[1,2]", b"[2,1]"),
    ],
)
def test_different_values_never_share_a_fingerprint(first, second):
    assert not same_payload(fingerprint(first), fingerprint(second))


def test_an_incidental_field_may_change_and_no_other():
    original = fingerprint(b'{"amount":1,"sent":1}', {"sent"})
    assert same_payload(original, fingerprint(b'{"amount":1,"sent":2}', {"sent"}))
    assert not same_payload(original, fingerprint(b'{"amount":2,"sent":1}', {"sent"}))


@pytest.mark.parametrize("later", [set(), {"trace"}, {"sent", "trace"}])
def test_the_same_bytes_stay_a_duplicate_when_the_incidental_fields_change(later):
    data = b'{"amount":1,"sent":1,"trace":"x"}'
    assert same_payload(fingerprint(data, {"sent"}), fingerprint(data, later))


@seeded
@given(documents)
def test_spelling_does_not_change_a_fingerprint(document):
    plain, fancy = json.dumps(document, ensure_ascii=False), json.dumps(document, sort_keys=True, indent=2)
    assert fingerprint(plain.encode()) == fingerprint(fancy.encode())


@pytest.mark.parametrize(
    "data", [b"", b"{", b"NaN", b'"\xff"', b"[" * 10_000 + b"]" * 10_000, b"1e" + b"9" * 30, b"9" * 10_000]
)
def test_what_is_not_json_is_unreadable(data):
    with pytest.raises(Unreadable):
        fingerprint(data)


def nest_json(depth, text=""):
    """Return canonical JSON of `depth` alternating objects and arrays, with the string `text` at each level."""
    document = text
    for level in range(depth):
        document = [text, document, text] if level % 2 else {text: document}
    return json.dumps(document, separators=(",", ":")).encode()


@seeded
@given(st.text('[]{}"\\a', max_size=6))
def test_depth_limit_is_200_levels_and_ignores_brackets_in_strings(text):
    assert fingerprint(nest_json(200, text)) == sha256(nest_json(200, text)).digest()
    with pytest.raises(Unreadable, match="more than 200 levels"):
        fingerprint(nest_json(201, text))


def test_sibling_containers_do_not_count_towards_depth_limit():
    data = b"[" + b",".join([nest_json(199)] * 5) + b"]"
    assert fingerprint(data) == sha256(data).digest()


def test_too_deep_payload_matches_stored_canonical_and_raw_fingerprints():
    data = nest_json(300)
    assert same_payload(fingerprint_unreadable(data), sha256(data).digest())
    assert same_payload(fingerprint_unreadable(data), raw_fingerprint(data))
    assert not same_payload(fingerprint_unreadable(data), fingerprint_unreadable(nest_json(301)))


@pytest.mark.parametrize("data", [None, b"", b"{"])
def test_invalid_json_keeps_its_raw_fingerprint(data):
    assert fingerprint_unreadable(data) == raw_fingerprint(data)
