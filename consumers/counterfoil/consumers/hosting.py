"""Runs consumers and providers, and the relay for what they and their application enqueue."""

from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager

from faststream.kafka import KafkaBroker
from prometheus_client import CollectorRegistry
from sqlalchemy.ext.asyncio import AsyncEngine

from counterfoil.consumers.consumer import Consumer
from counterfoil.consumers.effects import Desk, Dispatcher, Provider, Scanner, open_desk
from counterfoil.consumers.gauges import exporting
from counterfoil.consumers.pipeline.processor import Processor
from counterfoil.consumers.store.providers import register_provider_types
from counterfoil.consumers.workers.gate import RegistrationGate
from counterfoil.consumers.workers.live import LiveWorker
from counterfoil.consumers.workers.maintenance import MaintenanceWorker
from counterfoil.consumers.workers.retention import RetentionWorker
from counterfoil.consumers.workers.retry import RetryWorker
from counterfoil.consumers.workers.subscription import connection_of
from counterfoil.outbox import Relay
from counterfoil.runtime import LIBRARY_SCHEMA, Settings, Supervisor, Worker, open_engine
from counterfoil.runtime.metrics import Metrics


def workers_of(
    consumer: Consumer, engine: AsyncEngine, settings: Settings, metrics: Metrics | None = None
) -> list[Worker]:
    processor = Processor(consumer, engine, settings, metrics)
    workers: list[Worker] = [LiveWorker(processor), RetryWorker(processor), MaintenanceWorker(processor)]
    if consumer.retention is not None:
        workers.append(RetentionWorker(engine, consumer, consumer.retention))
    return workers


async def start_providers(
    stack: AsyncExitStack, providers: Iterable[Provider], desk: Desk, metrics: Metrics | None = None
) -> list[Worker]:
    """Enters their lifespans. Give the desk a pool of its own, so that nothing else can hold up a heartbeat."""
    workers: list[Worker] = [Scanner(desk)]
    for provider in providers:
        await stack.enter_async_context(provider.lifespan())
        await register_provider_types(desk.engine, provider.name, provider.calls)
        workers.append(Dispatcher(provider, desk, metrics))
    return workers


@asynccontextmanager
async def running(
    *parts: Consumer | Provider,
    settings: Settings | None = None,
    relay: bool = True,
    broker: KafkaBroker | None = None,
    registry: CollectorRegistry | None = None,
) -> AsyncIterator[Supervisor]:
    """Run in the background for as long as this is entered, as in a FastAPI or FastStream lifespan.

    Leaving finishes the transactions in progress, and hands partitions and lease over at once.
    With `broker`, Kafka is reached where and as that broker does, whatever the `kafka_*` settings say.
    With `registry`, that Prometheus registry has the metrics meanwhile.
    """
    if broker is not None:
        connection = connection_of(broker)
        settings = settings or Settings(kafka_bootstrap=",".join(connection["bootstrap_servers"]))
        settings = settings.with_kafka_connection(connection)
    settings = settings or Settings()
    consumers = [part for part in parts if isinstance(part, Consumer)]
    metrics = None if registry is None else Metrics()
    async with AsyncExitStack() as stack:
        # However slow the listeners, the relay must find a connection to renew its lease on.
        in_listeners = sum(consumer.concurrency + 1 for consumer in consumers)
        engine = await stack.enter_async_context(open_engine(settings, reserved=in_listeners))
        await LIBRARY_SCHEMA.require(engine)
        for consumer in consumers:
            consumer.check()
        gate = RegistrationGate(engine, settings, consumers)
        await gate.try_open()
        workers = gate.guard_workers(Relay(engine, settings, metrics=metrics)) if relay else []
        for consumer in consumers:
            await stack.enter_async_context(consumer.lifespan())
            workers += gate.guard_workers(*workers_of(consumer, engine, settings, metrics))
        if providers := [part for part in parts if isinstance(part, Provider)]:
            desk = await stack.enter_async_context(open_desk(settings))
            workers += await start_providers(stack, providers, desk, metrics)
        supervisor = Supervisor(workers)
        if registry is not None and metrics is not None:
            await stack.enter_async_context(exporting(registry, metrics, supervisor, [(engine, settings)]))
        yield await stack.enter_async_context(supervisor)
