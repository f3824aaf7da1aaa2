"""Creates schemas and topics, and registers consumers."""

from collections.abc import Collection
from dataclasses import dataclass, field

from aiokafka.errors import KafkaError

from counterfoil.consumers import Consumer
from counterfoil.consumers.effects import Provider
from counterfoil.consumers.registry import register_consumers, register_names
from counterfoil.gateway import GATEWAY_SCHEMA, Actions, ReceiptKeeper
from counterfoil.ledger import LEDGER_SCHEMA, ledger
from counterfoil.runtime import (
    LIBRARY_SCHEMA,
    Schema,
    Settings,
    TopicError,
    describe,
    ensure_topics,
    migration_sql,
    open_engine,
    open_reader,
)
from counterfoil.system.declarations import UNDECLARED_TYPES_FIX, describe_undeclared_types

# Keys, sessions and the audit are the gateway's tables, whether or not a gateway runs.
_CONSOLE_SCHEMAS = [LIBRARY_SCHEMA, GATEWAY_SCHEMA]


@dataclass(frozen=True, slots=True)
class Migrated:
    """What this call did; `migrations` and `topics` are empty if everything was in place."""

    migrations: list[str]
    topics: list[str]
    warnings: list[str] = field(default_factory=list)


def home_of(consumer: Consumer | Provider, settings: Settings) -> tuple[Settings, list[Schema]]:
    """The settings of a consumer's database, and the schemas that it needs there."""
    return settings.for_ledger() if consumer is ledger else settings, _schemas_of(consumer)


def _schemas_of(consumer: Consumer | Provider) -> list[Schema]:
    if consumer is ledger:
        return [LIBRARY_SCHEMA, LEDGER_SCHEMA]
    return [LIBRARY_SCHEMA, GATEWAY_SCHEMA] if isinstance(consumer, ReceiptKeeper) else [LIBRARY_SCHEMA]


def named_or_built_in(
    consumers: Collection[Consumer | Provider], topics: Collection[str], actions: Actions | None = None
) -> Collection[Consumer | Provider]:
    """Naming nothing means gateway and ledger."""
    return consumers if consumers or topics else (ReceiptKeeper(actions or Actions()), ledger)


def migration_script(
    consumers: Collection[Consumer | Provider] = (), topics: Collection[str] = (), *, console: bool = False
) -> str:
    """The SQL that `migrate` would run for these, were they all on one database. Safe to repeat and race."""
    parts = consumers if console else named_or_built_in(consumers, topics)
    needed = [schema for part in parts for schema in _schemas_of(part)] + (_CONSOLE_SCHEMAS if console else [])
    return migration_sql(dict.fromkeys([LIBRARY_SCHEMA, *needed])) + ";"


async def migrate(
    settings: Settings,
    consumers: Collection[Consumer | Provider] = (),
    topics: Collection[str] = (),
    *,
    actions: Actions | None = None,
    create_topics: bool = True,
    console: bool = False,
    take_over: bool = False,
) -> Migrated:
    """Prepare what these need or, given none, gateway and ledger. Safe to repeat and race.

    Raises `RegistrationError` for a consumer that could not start. `take_over` moves the consumers' Kafka groups to
    this database if they belong to another.
    """
    consumers = consumers if console else named_or_built_in(consumers, topics, actions)
    homes = [home_of(consumer, settings) for consumer in consumers]
    if topics:
        homes.append((settings, [LIBRARY_SCHEMA]))
    if console:
        homes.append((settings, _CONSOLE_SCHEMAS))
    applied = []
    for home, schemas in homes:
        async with open_engine(home) as engine:
            for schema in schemas:
                applied += [f"{schema.name}/{name}" for name in await schema.migrate(engine)]
    wanted = set(topics).union(*(consumer.all_topics for consumer in consumers))
    created = await ensure_topics(settings, wanted) if create_topics else []
    warnings = []
    for home in settings.by_database().values():
        declared = [
            part
            for part in consumers
            if isinstance(part, Consumer) and home_of(part, settings)[0].database_url == home.database_url
        ]
        if declared:
            warnings += await _register_consumers(home, declared, take_over)
        warnings += (f"{consumer.name}: {line}" for consumer in declared for line in consumer.list_undeclared_answers())
    return Migrated(list(dict.fromkeys(applied)), created, warnings)


async def _register_consumers(settings: Settings, declared: Collection[Consumer], take_over: bool) -> list[str]:
    """Return warnings. A migration may run without access to Kafka or to the groups, since start-up checks again."""
    async with open_engine(settings) as engine:
        try:
            await register_consumers(engine, settings, declared, starting=False, take_over=take_over)
        except (KafkaError, TopicError, TimeoutError) as error:
            if take_over:
                raise
            await register_names(engine, settings, declared)
            return [f"the consumers' Kafka groups and topics were not checked: {describe(error)}"]
    warnings: list[str] = []
    try:
        async with open_reader(settings) as reader:
            for consumer in declared:
                lines = await describe_undeclared_types(reader, settings.topic_prefix, consumer)
                warnings += (f"{line}. {UNDECLARED_TYPES_FIX}" for line in lines)
    except (KafkaError, TimeoutError) as error:
        warnings.append(f"the topics were not sampled for types that have no listener: {describe(error)}")
    return warnings
