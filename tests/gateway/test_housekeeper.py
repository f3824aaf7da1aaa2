"""The housekeeper's scan for receipts that committed before their intent."""

from counterfoil.gateway import Gateway, Housekeeper, housekeeper
from counterfoil.gateway.policy import PolicyFile
from tests.support.services import served, sql

INSERT_RECEIPT = """
INSERT INTO gateway.receipts (intent_id, id, kind, sender, type, fingerprint, data)
SELECT id, id, 'applied', 'ledger', type, fingerprint, params FROM gateway.intents
"""


async def test_unreleased_intents_are_rescanned_only_after_the_interval(settings, engine, monkeypatch):
    settings.policy_file.write_text("rules: [{id: none, then: deny}]")
    async with served(settings, ["gateway"]) as acme:
        assert (await acme.propose("k")).status_code == 403
    worker = Housekeeper(Gateway(engine, PolicyFile(None, {})))

    async def scan_and_get_status():
        for _ in range(8):
            await worker.step()
        return (await sql(settings, "SELECT status FROM gateway.intents"))[0][0]

    await scan_and_get_status()
    await sql(settings, INSERT_RECEIPT)
    assert await scan_and_get_status() == "denied"
    monkeypatch.setattr(housekeeper, "UNRELEASED_SCAN_INTERVAL_S", 0)
    assert await scan_and_get_status() == "fulfilled"
