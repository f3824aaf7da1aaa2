"""Partitions that format version 1 stopped get the code of their reason."""

from counterfoil.runtime import LIBRARY_SCHEMA, Schema, open_engine
from tests.support.shop import rows

CODES_BY_REASON = {
    "Kafka's group is at offset 3 but the database has handled only up to 1: the database was restored": "group_ahead",
    "this process committed up to offset 3 but the database now says 1": "database_behind",
    "offsets 1 to 2 expired from Kafka before they were read": "records_expired",
    "the database has handled up to offset 2 but the partition ends at 1: Kafka lost messages": "log_truncated",
    "Kafka has no offset for the group: it expired, or the topic was made again": "log_unknown",
    None: None,
}


class ReleasedSchema(Schema):
    def migrations(self):
        return {name: sql for name, sql in super().migrations().items() if name < "0007"}


async def test_migration_derives_stop_code_from_stored_reason(settings):
    async with open_engine(settings) as engine:
        await ReleasedSchema(LIBRARY_SCHEMA.name, LIBRARY_SCHEMA.package).migrate(engine)
        await rows(engine, "INSERT INTO counterfoil.consumers (name) VALUES ('billing')")
        await rows(
            engine,
            "INSERT INTO counterfoil.positions (consumer, topic, first_offset, next_offset, stopped, partition)"
            " SELECT 'billing', 'orders', 0, 0, * FROM unnest($1::text[]) WITH ORDINALITY",
            list(CODES_BY_REASON),
        )
        await LIBRARY_SCHEMA.migrate(engine)
        assert dict(await rows(engine, "SELECT stopped, stop_code FROM counterfoil.positions")) == CODES_BY_REASON
