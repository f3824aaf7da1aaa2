"""Limits on the size, duration and memory of HTTP requests."""

import asyncio
import json
import re
import tracemalloc
from contextlib import asynccontextmanager

import pytest
from fastapi import Request

from counterfoil.runtime import Supervisor
from counterfoil.system.web import memory, protocol, server, shapes
from counterfoil.system.web.app import create_app
from counterfoil.system.web.bodies import MAX_VALUES, read_body
from counterfoil.system.web.proposing import MAX_BATCH_BYTES
from tests.support.services import client, item
from tests.support.waiting import eventually

GET = b"GET /openapi.json HTTP/1.1\r\nHost: test\r\n"
POST = b"POST /batch HTTP/1.1\r\nHost: test\r\n"


class BatchServer:
    """The production server and middleware, with a route that holds its parsed body until `may_respond` is set."""

    def __init__(self):
        self.may_respond = asyncio.Event()
        self.may_respond.set()
        self.parsed_count = 0
        self.url = None
        self.app = create_app(Supervisor([]), None, None)

        @self.app.post("/batch")
        async def count_items(request: Request) -> int:
            batch = await read_body(request, shapes.NewBatch, MAX_BATCH_BYTES)
            self.parsed_count += 1
            await self.may_respond.wait()
            return len(batch.intents)

    @asynccontextmanager
    async def connect(self):
        reader, writer = await asyncio.open_connection("127.0.0.1", int(self.url.rpartition(":")[2]))
        try:
            async with asyncio.timeout(30):
                yield reader, writer
        finally:
            writer.close()

    async def exchange(self, data):
        """Send `data`, and return everything that arrives until the server closes the connection."""
        async with self.connect() as (reader, writer):
            writer.write(data)
            return await reader.read()

    async def post(self, content):
        async with client(self.url) as http:
            return await http.post("/batch", content=content)

    async def wait_until_parsed(self, count):
        async def is_parsed():
            return self.parsed_count == count

        await eventually(is_parsed)


@pytest.fixture
async def api():
    batch_server = BatchServer()
    async with server.listening(batch_server.app, "127.0.0.1", 0) as batch_server.url:
        yield batch_server
        batch_server.may_respond.set()


def list_statuses(responses):
    return [int(status) for status in re.findall(rb"HTTP/1\.1 (\d{3})", responses)]


def make_batch(*items):
    return json.dumps({"intents": items}, separators=(",", ":")).encode()


@pytest.mark.parametrize(
    "request_bytes",
    [
        GET + b"X: " + b"a" * 5_000_000,
        b"GET /" + b"a" * 40_000,
        GET + b"X: a\r\n" * 100 + b"\r\n",
        GET.replace(b"json", b"json?" + b"a&" * 100) + b"\r\n",
    ],
    ids=["header size", "URL size", "header count", "query parameter count"],
)
async def test_oversized_headers_get_431(api, request_bytes):
    response = await api.exchange(request_bytes)
    assert list_statuses(response) == [431]
    assert json.loads(response.partition(b"\r\n\r\n")[2])["code"] == "headers_too_large"


async def test_header_limit_is_exact_and_applies_to_each_request(api):
    largest = (GET + b"X: ").ljust(protocol.MAX_HEADER_BYTES - 4, b"a") + b"\r\n\r\n"
    assert list_statuses(await api.exchange(largest * 3 + GET + b"Connection: close\r\n\r\n")) == [200] * 4
    assert list_statuses(await api.exchange(largest.replace(b"X:", b"XX:"))) == [431]


async def test_oversized_trailer_closes_the_connection(api):
    chunked = POST + b"Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n0\r\nX: "
    assert await api.exchange(chunked.ljust(2 * protocol.MAX_HEADER_BYTES, b"a")) == b""


async def test_error_of_a_pipelined_request_is_not_sent_as_the_response_to_an_earlier_one(api):
    assert list_statuses(await api.exchange(GET + b"\r\n" + GET + b"X: a\r\n" * 101)) == [200]


async def test_connection_closes_after_the_maximum_of_pipelined_requests(api):
    assert list_statuses(await api.exchange((GET + b"\r\n") * 200)) == [200] * (protocol.MAX_PIPELINED_REQUESTS + 1)


async def test_header_timeout_is_not_extended_by_further_bytes(api, monkeypatch):
    monkeypatch.setattr(protocol, "HEADER_TIMEOUT_S", 0.2)
    async with api.connect() as (reader, writer):
        writer.write(GET + b"X: ")
        response = asyncio.create_task(reader.read())
        while not (await asyncio.wait([response], timeout=0.02))[0]:
            writer.write(b"a")
    assert list_statuses(response.result()) == [408]


async def test_connection_closes_when_no_request_or_no_body_arrives(monkeypatch):
    monkeypatch.setattr(server, "KEEP_ALIVE_S", 0.2)
    monkeypatch.setattr(protocol, "BODY_TIMEOUT_S", 0.2)
    api = BatchServer()
    async with server.listening(api.app, "127.0.0.1", 0) as api.url:
        assert await api.exchange(b"") == b""
        assert await api.exchange(POST + b"Content-Length: 10\r\n\r\n{") == b""


async def test_read_timeouts_do_not_limit_the_time_to_respond(api, monkeypatch):
    monkeypatch.setattr(protocol, "HEADER_TIMEOUT_S", 0.1)
    monkeypatch.setattr(protocol, "BODY_TIMEOUT_S", 0.1)
    api.may_respond.clear()
    asyncio.get_running_loop().call_later(0.5, api.may_respond.set)
    body = make_batch(1)
    request = POST + b"Connection: close\r\nContent-Length: %d\r\n\r\n" % len(body) + body
    assert list_statuses(await api.exchange(request)) == [200]


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (make_batch(*[{}] * 690_000), "too_large"),
        (make_batch(*[","] * 520_000), "too_large"),
        (b"[" * 1_000_000 + b"]" * 1_000_000, "too_deep"),
    ],
    ids=["objects", "strings", "depth"],
)
async def test_structure_limits_are_checked_before_values_are_built(api, body, code):
    await api.post(make_batch(1))
    tracemalloc.start()
    try:
        response = await api.post(body)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert response.json()["code"] == code
    assert peak_bytes < 8 * len(body)


async def test_brackets_commas_and_escapes_in_strings_do_not_count_as_structure(api):
    strings = ["\\", "[{," * MAX_VALUES, '"', "[" * 20, '\\"[', "", "{" * 20]
    assert (await api.post(make_batch(*strings))).json() == len(strings)


async def test_thousands_of_validation_errors_are_counted_and_not_listed(api):
    response = await api.post(json.dumps({"intents": [1]} | dict.fromkeys(map(str, range(5000)))))
    assert (response.status_code, response.json()["detail"]) == (422, "body: has 5,000 invalid or unknown fields")


@pytest.mark.parametrize("stage", ["received", "parsed"])
async def test_large_bodies_wait_for_the_memory_budget_and_small_ones_do_not(monkeypatch, stage):
    body = make_batch("x" * 100_000)
    monkeypatch.setitem(memory.BUDGET_BYTES, stage, {"received": 250_000, "parsed": 2_000_000}[stage])
    api = BatchServer()
    api.may_respond.clear()
    async with server.listening(api.app, "127.0.0.1", 0) as api.url:
        requests = [asyncio.create_task(api.post(content)) for content in [body] * 4 + [make_batch(1)]]
        await api.wait_until_parsed(3)
        with monkeypatch.context() as patch:
            patch.setattr(memory, "RESERVATION_TIMEOUT_S", 0.1)
            rejected = await asyncio.wait_for(api.post(body), 10)
        api.may_respond.set()
        assert (rejected.status_code, rejected.json()["code"]) == (503, "overloaded")
        responses = await asyncio.gather(*requests)
        assert sorted(response.status_code for response in responses) == [200] * 5


async def test_page_that_is_read_in_parts_has_each_intent_once(acme):
    results = (await acme.batch([item(f"k{index}") for index in range(200)])).json()["results"]
    assert {result["status"] for result in results} == {202}
    first_page = (await acme.get("/v1/intents")).json()["intents"]
    second_page = (await acme.get("/v1/intents", before=first_page[-1]["id"])).json()["intents"]
    expected_ids = [intent["id"] for intent in first_page + second_page]
    assert len(set(expected_ids)) == 200
    for limit in (101, 200, 1000):
        page = (await acme.get("/v1/intents", limit=limit)).json()["intents"]
        assert [intent["id"] for intent in page] == expected_ids[:limit]


async def test_console_rejects_a_form_with_too_many_fields(http):
    response = await http.post("/console/sign-in", content=b"a=1&" * 100)
    assert response.status_code == 413
    assert "at most 100 fields" in response.text


async def test_docs_page_lists_every_route_and_loads_nothing(http):
    page, document = await http.get("/docs"), (await http.get("/openapi.json")).json()
    for path, methods in document["paths"].items():
        assert all(f"<h3>{method.upper()} {path}</h3>" in page.text for method in methods)
    anchors = {f"#{id}" for id in re.findall(r' id="([^"]+)"', page.text)}
    assert set(re.findall(r'(?:href|src)="([^"]+)"', page.text)) - anchors == {"openapi.json"}
    assert "<script" not in page.text
    assert page.headers["content-security-policy"].startswith("default-src 'none';")
