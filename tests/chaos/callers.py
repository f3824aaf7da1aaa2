"""HTTP callers that retry with the same key until they are answered, and write down every answer."""

import asyncio
import random

import httpx

from tests.chaos.journal import Credit

CALLERS = 4
PAUSE_S = 0.1
ANSWER_DEADLINE_S = 5
LARGEST_BATCH = 500
ACCOUNTS = [f"account-{number}" for number in range(40)]
# Opened half-way, so that a refusal that is delivered again would now succeed if it were not final.
LATE_ACCOUNT = "opened-late"


class Callers:
    """They share the accounts, and each waits for one answer before it sends its next request."""

    def __init__(self, http, site, fleet, journal, seed):
        self._http = http
        self._site = site
        self._fleet = fleet
        self._journal = journal
        self._seed = seed
        self._balancer = random.Random(seed)
        self._answered = []
        self.quota = 0
        """Batches grow until this many credits have been sent. Small requests flow regardless."""
        self.finishing = False
        self.next_batch_size = None
        """Overrides the number of credits in the next batch."""

    async def open_accounts(self, names):
        for name in names:
            body = {"account": name, "currency": "EUR"}
            (await self.request("POST", "/v1/accounts", body, role="operator")).raise_for_status()

    async def run(self):
        await asyncio.gather(*(self._call(random.Random(f"{self._seed} caller {n}")) for n in range(CALLERS)))

    async def ask_for_every_outcome(self):
        credits = list(self._journal.credits.values())
        for start in range(0, len(credits), 1000):
            await self._batch([(credit, credit.data) for credit in credits[start : start + 1000]])

    async def _call(self, chance):
        while (owed := self.quota - len(self._journal.credits)) > 0 or not self.finishing:
            began, draw = self._journal.tick(), chance.random()
            if draw < 0.1 and self._answered:
                await self._look_up(chance.choice(self._answered[-200:]))
            elif draw < 0.55:
                await self._single(*self._item(chance, began))
            else:
                size = min(max(owed // 10, chance.randint(2, 8)), LARGEST_BATCH)
                size, self.next_batch_size = self.next_batch_size or size, None
                await self._batch([self._item(chance, began) for _ in range(size)])
            await asyncio.sleep(chance.uniform(0, 2 * PAUSE_S))

    def _item(self, chance, began):
        """A credit, and the parameters to send under its key: mostly new, else a repeat or a changed payload."""
        draw = chance.random()
        if draw < 0.08 and self._answered:
            credit = chance.choice(self._answered)
            self._journal.tally["repeats" if draw < 0.06 else "changed payloads"] += 1
            return credit, credit.data if draw < 0.06 else credit.data | {"amount_minor": 1_000_000}
        number = len(self._journal.credits)
        key, account, currency, due = f"credit-{number}", chance.choice(ACCOUNTS), "EUR", ("fulfilled",)
        if draw > 0.98:
            account, due = "never-opened", ("unknown_account",)
        elif draw > 0.96:
            currency, due = "USD", ("currency_mismatch",)
        elif draw > 0.94:
            account, due = LATE_ACCOUNT, ("unknown_account", "fulfilled")
        # The reference names the operation in the ledger's entries, without any id that the product derives.
        data = {"account": account, "amount_minor": chance.randint(1, 9999), "currency": currency, "reference": key}
        credit = self._journal.credits[key] = Credit(key=key, data=data, number=number, began=began, due=due)
        return credit, data

    async def _single(self, credit, params):
        answer = await self.request("POST", "/v1/intents", {"action": "credit", "params": params}, key=credit.key)
        body = {"intent" if answer.status_code == 202 else "problem": answer.json()}
        result = {"status": answer.status_code, "replayed": "idempotent-replayed" in answer.headers} | body
        self._note(credit, params, result, self._journal.tick())

    async def _batch(self, items):
        body = {"intents": [{"key": credit.key, "action": "credit", "params": params} for credit, params in items]}
        answer = (await self.request("POST", "/v1/intents/batch", body)).raise_for_status()
        now = self._journal.tick()
        for (credit, params), result in zip(items, answer.json()["results"], strict=True):
            self._note(credit, params, result, now)

    async def _look_up(self, credit):
        had_outcome = credit.receipt is not None
        answer = await self.request("GET", f"/v1/intents/{credit.intent}?wait=0.2")
        if answer.status_code != 200:
            self._journal.violation("lost", f"{credit.key} was accepted, and a look-up got {answer.status_code}")
        elif had_outcome and answer.json()["receipt"] is None:
            self._journal.violation("two_outcomes", f"{credit.key} had an outcome, and is pending again")
        else:
            self._note_intent(credit, answer.json())

    def _note(self, credit, params, result, now):
        if params != credit.data:
            if result["status"] != 422 or result["problem"]["code"] != "key_reused":
                self._journal.violation("wrong_answer", f"{credit.key} with a changed payload got {result}")
        elif result["status"] != 202:
            self._journal.violation("wrong_answer", f"{credit.key} got {result}")
        else:
            if credit.intent is None:
                credit.intent, credit.confirmed = result["intent"]["id"], now
                self._answered.append(credit)
            elif not result["replayed"]:
                self._journal.violation("doubled", f"{credit.key} was accepted before, and again as new")
            self._note_intent(credit, result["intent"])

    def _note_intent(self, credit, intent):
        receipt = intent["receipt"]
        status = "pending" if receipt is None else "refused" if "code" in receipt else "fulfilled"
        if (intent["id"], intent["params"], intent["status"]) != (credit.intent, credit.data, status):
            self._journal.violation("wrong_answer", f"{credit.key} is intent {credit.intent}, and got {intent}")
        credit.receipt = credit.receipt or receipt
        if receipt not in (None, credit.receipt):
            self._journal.violation("two_outcomes", f"{credit.key} was told {credit.receipt}, then {receipt}")

    async def request(self, method, path, body=None, *, key=None, role="proposer"):
        """The first answer that is not "unknown", from whichever gateway gives one."""
        headers = {"Authorization": f"Bearer {self._site.tokens[role]}"} | ({"Idempotency-Key": key} if key else {})
        while True:
            if urls := self._fleet.gateway_urls():
                url = self._balancer.choice(urls) + path
                try:
                    answer = await self._http.request(method, url, json=body, headers=headers)
                except httpx.TransportError:
                    self._journal.tally["retries after no answer"] += 1
                else:
                    if answer.status_code < 500:
                        return answer
                    self._journal.tally[f"retries after {answer.status_code}"] += 1
            await asyncio.sleep(PAUSE_S)


def http_client():
    return httpx.AsyncClient(timeout=ANSWER_DEADLINE_S, verify=False, trust_env=False)
