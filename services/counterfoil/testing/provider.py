"""An HTTP provider that fails on purpose, and counts requests apart from effects, so that a wrong resend shows."""

import json
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Literal, Self, get_args
from urllib.parse import unquote

Behaviour = Literal[
    "normal", "refuses", "rate_limits", "stays_pending", "times_out_before_applying", "times_out_after_applying"
]

_Answer = tuple[int, object]


@dataclass(frozen=True, slots=True)
class Request:
    key: str
    path: str
    body: bytes


class FaultyProvider:
    """Serves on loopback while it is entered.

    A POST to any path is a call, and a GET whose path ends in a key is a look-up. `behaviour` chooses what happens
    to each call once the `script` has run out, and `result` makes the body of a success.
    """

    def __init__(
        self,
        *,
        deduplicates: bool = True,
        behaviour: Callable[[Request], Behaviour] = lambda _: "normal",
        result: Callable[[Request], object] = lambda request: {"id": f"effect-{request.key}"},
        key_header: str = "Idempotency-Key",
    ) -> None:
        self.requests: list[Request] = []
        """Every call that arrived."""
        self.effects: list[Request] = []
        """Those that it applied."""
        self.look_ups: list[str] = []
        self.look_up_lags = False
        """While true, a look-up finds nothing and confirms nothing."""
        self.key_header = key_header
        self._deduplicates = deduplicates
        self.behaviour = behaviour
        self._result = result
        self._script: deque[Behaviour] = deque()
        self._results: dict[str, object] = {}
        self._remembered: set[str] = set()
        self._pending: dict[str, Request] = {}
        self._failed_keys: set[str] = set()
        self._lock = threading.Lock()

    def script(self, *behaviours: Behaviour) -> None:
        """What the next calls meet, one each."""
        if unknown := set(behaviours) - set(get_args(Behaviour)):
            raise ValueError(f"{unknown.pop()!r} is none of {', '.join(get_args(Behaviour))}")
        self._script.extend(behaviours)

    def expire_keys(self) -> None:
        """Forget every key so far: a call that repeats one is applied again."""
        self._remembered.clear()

    def apply_pending(self, key: str) -> None:
        """Apply the call with this key, which met `stays_pending`."""
        with self._lock:
            self._apply_request(self._pending.pop(key))

    def fail_key(self, key: str) -> None:
        """Make look-ups report the call with this key as failed, whether it is pending or applied."""
        self._failed_keys.add(key)

    def __enter__(self) -> Self:
        self._server = _Server(self)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    def _call(self, request: Request, deadline: str | None) -> _Answer | None:
        with self._lock:
            self.requests.append(request)
            if deadline is not None and datetime.fromisoformat(deadline) <= datetime.now(UTC):
                return 408, {"error": "it arrived after its deadline"}
            behaviour = self._script.popleft() if self._script else self.behaviour(request)
            if behaviour == "refuses":
                return 402, {"error": "declined"}
            if behaviour == "rate_limits":
                return 429, {"error": "too many requests"}
            if behaviour == "stays_pending":
                self._pending[request.key] = request
                return 202, {"status": "pending"}
            if behaviour == "times_out_before_applying":
                return None
            if not (self._deduplicates and request.key in self._remembered):
                self._apply_request(request)
            return (200, self._results[request.key]) if behaviour == "normal" else None

    def _apply_request(self, request: Request) -> None:
        self.effects.append(request)
        self._results[request.key] = self._result(request)
        self._remembered.add(request.key)

    def _look_up(self, key: str) -> _Answer:
        with self._lock:
            self.look_ups.append(key)
            if key in self._failed_keys and not self.look_up_lags:
                return 402, {"error": "failed"}
            if key in self._pending and not self.look_up_lags:
                return 202, {"status": "pending"}
            if key in self._results and not self.look_up_lags:
                return 200, self._results[key]
            return 404, {"confirmed": not self.look_up_lags}


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, provider: FaultyProvider) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.provider = provider


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        # Callers are expected to give up, and to be killed.
        with suppress(ConnectionError):
            super().handle()

    def do_POST(self) -> None:
        provider, length = self.server.provider, int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(length)) < length:
            raise ConnectionAbortedError
        if not (key := self.headers.get(provider.key_header)):
            self._answer(400, {"error": f"send the {provider.key_header} header"})
        elif answer := provider._call(Request(key, self.path, body), self.headers.get("Deadline")):
            self._answer(*answer)
        else:
            # Silence, until the caller hangs up.
            self.rfile.read()

    def do_GET(self) -> None:
        self._answer(*self.server.provider._look_up(unquote(self.path.rpartition("/")[2])))

    def _answer(self, status: int, document: object) -> None:
        body = json.dumps(document).encode()
        self.send_response_only(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
