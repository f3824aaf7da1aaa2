"""Records which provider serves each effect type, for `status`."""

from collections.abc import Collection

from sqlalchemy.ext.asyncio import AsyncEngine

from counterfoil.runtime import transaction

_REGISTER = """
INSERT INTO counterfoil.provider_types SELECT unnest($2::text[]), $1 ORDER BY 1
ON CONFLICT (type) DO UPDATE SET provider = $1
"""


async def register_provider_types(engine: AsyncEngine, provider_name: str, types: Collection[str]) -> None:
    async with transaction(engine) as connection:
        await connection.execute(_REGISTER, provider_name, list(types))
