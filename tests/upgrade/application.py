"""The application whose data the fixture holds. It runs on both commit 41a550e and the current code."""

from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession

from counterfoil.consumers import Consumer, Delivery, Policy
from counterfoil.consumers.effects import Applied, Attempt, Effect, NotApplied, Provider, Terms
from counterfoil.contracts import Message
from counterfoil.gateway import Actions, Facts, action
from counterfoil.runtime import Settings

TENANT = "acme"
# Neither table has a unique key on the operation, so a doubled effect shows as a second row.
TABLES = """
CREATE TABLE applied_operations (id serial PRIMARY KEY, tenant text, customer text, operation text);
CREATE TABLE bank_payments (idempotency_key text, invoice text);
"""
POLICY = """
rules:
  - {id: small, up_to: 500.00 EUR, then: allow}
  - {id: large, currency: EUR, then: ask}
"""
_INSERT_OPERATION = text(
    "INSERT INTO applied_operations (tenant, customer, operation) VALUES (:tenant, :customer, :operation)"
)


class OrderPlaced(Message, type="order.placed", key="customer", replies="order.replies"):
    customer: str
    amount_minor: int = 100


class OrderCancelled(Message, type="order.cancelled", key="customer", replies="order.replies"):
    customer: str


class OrderBilled(Message, type="order.billed", topic="order.replies", key="customer"):
    customer: str


class Shipment(Message, type="shipment", key="customer"):
    """Its topic did not exist before the upgrade."""

    customer: str


class Document(Message, type="document", key="customer"):
    """Its topic limited the size of a record before the upgrade."""

    customer: str
    content: str = ""


class Payout(Effect, type="payout", replies="payout.receipts"):
    terms = Terms(deadline_s=3)

    invoice: str


@action(group="payouts", facts=lambda _: Facts(amount_minor=100, currency="EUR"))
def pay_out(payout: Payout) -> Payout:
    return payout


ACTIONS = Actions([pay_out])


def create_settings(database_url, ledger_database_url, kafka_bootstrap, directory):
    policy_file = directory / "policy.yaml"
    policy_file.write_text(POLICY)
    return Settings(
        database_url=database_url,
        ledger_database_url=ledger_database_url,
        kafka_bootstrap=kafka_bootstrap,
        topic_prefix="shop.",
        group_prefix="shop.",
        partitions=2,
        policy_file=policy_file,
    )


def create_billing(errors):
    """Return the consumer `billing`. Its listeners raise `errors[operation]`, if that exists."""
    billing = Consumer("billing")
    policy = Policy(attempts=1000, never_retry=(PermissionError,))

    async def apply_operation(customer, session, delivery):
        row = {"tenant": delivery.tenant, "customer": customer, "operation": delivery.operation}
        await session.execute(_INSERT_OPERATION, row)
        if error := errors.get(delivery.operation):
            raise error
        return OrderBilled(customer=customer)

    @billing.listener(policy=policy)
    async def bill_order(order: OrderPlaced, session: AsyncSession, delivery: Delivery) -> OrderBilled:
        return await apply_operation(order.customer, session, delivery)

    @billing.listener(policy=policy)
    async def cancel_order(order: OrderCancelled, session: AsyncSession, delivery: Delivery) -> OrderBilled:
        return await apply_operation(order.customer, session, delivery)

    return billing


def create_bank(engine, after_payment=None, before_lookup=None):
    """Return a provider that does not deduplicate, and stores its payments in `bank_payments`.

    The optional async hooks take the invoice, and can hang or raise.
    """
    bank = Provider("bank")

    @bank.call
    async def send_payout(payout: Payout, attempt: Attempt):
        async with engine.begin() as connection:
            row = {"key": attempt.key, "invoice": payout.invoice}
            await connection.execute(text("INSERT INTO bank_payments VALUES (:key, :invoice)"), row)
        if after_payment:
            await after_payment(payout.invoice)
        return {"paid": payout.invoice}

    @bank.look_up
    async def find_payout(payout: Payout, attempt: Attempt):
        if before_lookup and (result := await before_lookup(payout.invoice)):
            return result
        async with engine.begin() as connection:
            query = text("SELECT 1 FROM bank_payments WHERE idempotency_key = :key")
            is_paid = await connection.scalar(query, {"key": attempt.key})
        return Applied({"paid": payout.invoice}) if is_paid else NotApplied()

    return bank
