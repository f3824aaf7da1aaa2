"""Checks the database's encoding and the values of our sequences."""

from collections.abc import Collection

from asyncpg import InsufficientPrivilegeError

from counterfoil.runtime import Driver, Schema
from counterfoil.system.doctor.findings import Findings

_FIND_STALE_SEQUENCES = """
SELECT sequence_oid::text FROM unnest($1::text[]) schema_name, counterfoil.find_stale_sequences(schema_name)
"""


async def check_encoding(findings: Findings, driver: Driver) -> None:
    encoding = await driver.fetchval("SELECT getdatabaseencoding()")
    findings.expect(
        "encoding",
        encoding == "UTF8",
        f"the database's encoding is {encoding}",
        risk="`migrate` and start-up require UTF8",
        fix="Restore a dump of it into a database created with ENCODING UTF8",
    )


async def check_sequence_values(findings: Findings, driver: Driver, schemas: Collection[Schema]) -> None:
    try:
        stale_names = [row[0] for row in await driver.fetch(_FIND_STALE_SEQUENCES, [schema.name for schema in schemas])]
    except InsufficientPrivilegeError as error:
        findings.add("failure", "sequence-values", f"start-up fails: {error}", "Grant that privilege")
        return
    findings.expect(
        "sequence-values",
        not stale_names,
        f"{', '.join(stale_names) or 'no sequence'} would return ids below the stored ones",
        risk="a new row can overtake an older one, or violate the primary key",
        fix="Run `counterfoil migrate`",
    )
