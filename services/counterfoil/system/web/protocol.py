"""uvicorn's HTTP/1.1 protocol, with the size limits and timeouts that it lacks."""

import asyncio
from http import HTTPStatus

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from counterfoil.system.web.problems import Problem

MAX_HEADER_BYTES = 32 * 1024
MAX_HEADER_COUNT = 100
MAX_QUERY_PARAMETERS = 100
MAX_PIPELINED_REQUESTS = 16
HEADER_TIMEOUT_S = 10
# For routes with no body timeout of their own. It exceeds the API's timeouts for memory and for the body together.
BODY_TIMEOUT_S = 90
# Closing a socket with unread input resets it, and the client could lose the error response.
LINGER_TIMEOUT_S = 5


class _StopParsingError(Exception):
    """Raised in a parser callback, which is the only way to stop httptools within a buffer."""


class LimitedHttpProtocol(HttpToolsProtocol):
    # Bytes since the last end of headers, body data or end of request: a request line, headers or trailers.
    _header_bytes = 0
    _is_reading_headers = False
    _is_reading_body = False
    _is_discarding = False
    _read_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_keep_alive_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_read_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        # httptools buffers an incomplete header without any callback, so it is fed at most the remaining allowance.
        remaining = memoryview(data)
        while remaining and not self._is_discarding and not self.transport.is_closing():
            allowance = MAX_HEADER_BYTES - self._header_bytes
            chunk, remaining = remaining[:allowance], remaining[allowance:]
            self._header_bytes += len(chunk)
            super().data_received(chunk)
            if self._header_bytes >= MAX_HEADER_BYTES and not self._is_discarding:
                detail = f"the request line and headers exceed the limit of {MAX_HEADER_BYTES:,} bytes"
                self._reject_request(Problem(431, "headers_too_large", detail))
        if self._read_timer is not None or self._is_discarding:
            return
        if self._is_reading_body:
            self._read_timer = self.loop.call_later(BODY_TIMEOUT_S, self.transport.close)
        elif self.cycle is None or self.cycle.response_complete:
            if self._is_reading_headers or self._header_bytes:
                self._read_timer = self.loop.call_later(HEADER_TIMEOUT_S, self._reject_slow_headers)
            else:
                self._start_keep_alive_timer()

    def on_message_begin(self) -> None:
        if len(self.pipeline) >= MAX_PIPELINED_REQUESTS:
            self._close_after_pending_responses()
            raise _StopParsingError
        self._is_reading_headers = True
        super().on_message_begin()

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) >= MAX_HEADER_COUNT:
            detail = f"the request has more than {MAX_HEADER_COUNT} headers"
            self._reject_request(Problem(431, "headers_too_large", detail))
            raise _StopParsingError
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if self.url.count(b"&") >= MAX_QUERY_PARAMETERS:
            detail = f"the URL has more than {MAX_QUERY_PARAMETERS} query parameters"
            self._reject_request(Problem(431, "headers_too_large", detail))
            raise _StopParsingError
        self._cancel_read_timer()
        self._header_bytes, self._is_reading_headers, self._is_reading_body = 0, False, True
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._cancel_read_timer()
        self._header_bytes, self._is_reading_body = 0, False
        super().on_message_complete()

    def send_400_response(self, msg: str) -> None:
        # uvicorn treats _StopParsingError as a malformed request.
        if not self._is_discarding:
            super().send_400_response(msg)

    def _reject_slow_headers(self) -> None:
        self._reject_request(Problem(408, "slow_headers", f"the headers did not arrive within {HEADER_TIMEOUT_S} s"))

    def _reject_request(self, problem: Problem) -> None:
        self._is_discarding = True
        self._cancel_read_timer()
        if self._is_reading_body or self.transport.is_closing():
            self.transport.close()
        elif self.cycle is not None and not self.cycle.response_complete:
            # The client would take an error written now for the response to an earlier request, which may succeed.
            self._close_after_pending_responses()
        else:
            response = problem.response()
            lines = [
                f"HTTP/1.1 {problem.status} {HTTPStatus(problem.status).phrase}".encode(),
                *map(b": ".join, response.raw_headers),
                b"connection: close",
            ]
            self.transport.write(b"\r\n".join([*lines, b"", response.body]))
            self.transport.write_eof()
            self._read_timer = self.loop.call_later(LINGER_TIMEOUT_S, self.transport.close)

    def _close_after_pending_responses(self) -> None:
        self._is_discarding = True
        self.cycle.keep_alive = False

    def _start_keep_alive_timer(self) -> None:
        self._unset_keepalive_if_required()
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.timeout_keep_alive_handler)

    def _cancel_read_timer(self) -> None:
        if self._read_timer is not None:
            self._read_timer.cancel()
            self._read_timer = None
