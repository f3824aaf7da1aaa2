from tests.support.policies import ASK_ABOVE_500
from tests.support.services import item, new_tenant, params

READERS = {"proposer", "approver", "operator"}
OVERSEERS = {"approver", "operator"}
REASON = {"reason": "test"}

# Who may call each route, and a valid body for it.
ROUTES = {
    "get /v1/key": (READERS, None),
    "get /v1/actions": (READERS, None),
    "post /v1/intents": ({"proposer"}, {"action": "credit", "params": params()}),
    "post /v1/intents/batch": ({"proposer"}, {"intents": [item("k")]}),
    "get /v1/intents": (READERS, None),
    "get /v1/intents/{id}": (READERS, None),
    "post /v1/intents/{id}/approve": ({"approver"}, REASON),
    "post /v1/intents/{id}/reject": ({"approver"}, REASON),
    "post /v1/intents/{id}/cancel": ({"proposer", "operator"}, REASON),
    "post /v1/intents/{id}/review": ({"approver"}, {"happened": True}),
    "get /v1/audit/traces/{trace_id}": (READERS, None),
    "get /v1/shadow": (OVERSEERS, None),
    "get /v1/kill-switch": (OVERSEERS, None),
    "post /v1/kill-switch": ({"operator"}, REASON | {"on": False}),
    "post /v1/effects/claim": ({"worker"}, {"types": ["payout"]}),
    "post /v1/effects/{id}/heartbeat": ({"worker"}, {"fence": 1}),
    "post /v1/effects/{id}/complete": ({"worker"}, {"fence": 1, "outcome": "applied"}),
    "post /v1/accounts": ({"operator"}, {"account": "bob", "currency": "EUR"}),
    "get /v1/accounts/{account}": (READERS, None),
    "post /v1/lookups/keys": (READERS, {"keys": ["k"]}),
    "post /v1/lookups/accounts": (READERS, {"accounts": ["alice"]}),
}


async def test_the_whole_table_of_role_by_route_across_two_tenants(shared, http, acme, policy):
    policy("shadow: [notes]" + ASK_ABOVE_500)
    globex = await new_tenant(shared, http)
    paths = (await http.get("/openapi.json")).json()["paths"]
    assert {f"{method} {path}" for path in paths for method in paths[path] if path.startswith("/v1")} == ROUTES.keys()

    for route, (roles, body) in ROUTES.items():
        method, path = route.split()
        for headers in ({}, {"Authorization": "Bearer cf_unknown"}, {"Authorization": acme.keys["operator"].key}):
            response = await http.request(method, path, headers=headers)
            assert (response.status_code, response.headers["WWW-Authenticate"]) == (401, "Bearer")
        for role in acme.keys:
            subject = {"action": "send_note", "params": {"to": "bob"}}
            subject = subject if "review" in path else {"action": "credit", "params": params(75_000)}
            id = (await acme.submit(f"{route} {role}", subject)).json()["id"]
            url = path.format(id=id, trace_id=id, account="alice")
            theirs, ours = [
                await http.request(method, url, json=body, headers=tenant.headers(role) | {"Idempotency-Key": "k"})
                for tenant in (globex, acme)
            ]
            if role not in roles:
                assert [each.json()["code"] for each in (theirs, ours)] == ["wrong_role"] * 2, (route, role)
            elif path.startswith("/v1/effects/{id}"):
                # tests/effects/test_http_workers.py has these two with a real lease, across tenants.
                assert [each.status_code for each in (theirs, ours)] == [409, 409]
            else:
                assert ours.is_success, (route, role, ours.text)
                assert (theirs.status_code == 404) if "{" in path else theirs.is_success, (route, role)
                assert acme.name not in theirs.text and acme.keys["proposer"].id not in theirs.text
    assert (await globex.get("/v1/intents", before=id)).status_code == 404
