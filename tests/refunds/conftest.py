import json
from pathlib import Path

import httpx
import pytest

from counterfoil.local import ChildProcess, free_port
from tests.support.programs import node_environment, node_modules

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def mock_url(tmp_path_factory):
    logs, environment, port = tmp_path_factory.mktemp("stripe"), node_environment(), free_port()
    environment["NODE_PATH"] = str(node_modules("stripe-stateful-mock", "0.0.16"))
    with ChildProcess(["node", HERE / "mock.js", str(port)], log=logs / "mock.log", env=environment) as node:
        node.wait_until(lambda: "listening" in node.log_tail(), timeout_s=60)
        yield f"http://127.0.0.1:{port}"


class Mock:
    """What a merchant would see in Stripe, and the faults of mock.js."""

    key = "sk_test_acmeAcmeAcme0001"

    def __init__(self, http):
        self._http = http

    def control(self, **changes):
        return self._http.post("/control", json=changes).json()

    def create(self, kind, **fields):
        return self._http.post(f"/v1/{kind}", data=fields).raise_for_status().json()["id"]

    def charge(self, currency="eur"):
        return self.create("charges", amount=100_000, currency=currency, source="tok_visa")

    def refunds(self, charge):
        return self._http.get("/v1/refunds", params={"charge": charge}).json()["data"]

    def posts(self):
        return [each["headers"] for each in self.control()["seen"] if each["method"] == "POST"]


@pytest.fixture(autouse=True)
def mock(mock_url, monkeypatch):
    """Every test here has the API base on loopback before a client exists."""
    monkeypatch.setenv("COUNTERFOIL_STRIPE_API_BASE", mock_url)
    monkeypatch.setenv("COUNTERFOIL_STRIPE_KEYS", json.dumps({"acme": Mock.key}))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with httpx.Client(base_url=mock_url, auth=(Mock.key, ""), verify=False, trust_env=False) as http:
        Mock(http).control(script=[], readScript=[], listLags=False, seen=[])
        yield Mock(http)
