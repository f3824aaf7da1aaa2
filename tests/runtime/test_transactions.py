"""The settings of our own transactions, and the classification of their errors."""

import asyncpg
import pytest
from sqlalchemy import text

from counterfoil.runtime import connect, is_contention
from counterfoil.runtime.database import build_local_settings, open_session_transaction


async def test_session_transaction_is_rolled_back_unless_caller_commits(engine):
    async with connect(engine) as connection:
        await connection.execute("CREATE TABLE numbers (value int)")
    for value in (1, 2):
        async with open_session_transaction(engine, timeout_s=5) as (sqlalchemy_connection, connection):
            await connection.execute("INSERT INTO numbers VALUES ($1)", value)
            await sqlalchemy_connection.execute(text("INSERT INTO numbers VALUES (:value)"), {"value": value * 10})
            if value == 2:
                await sqlalchemy_connection.commit()
    async with connect(engine) as connection:
        assert await connection.fetchval("SELECT array_agg(value ORDER BY value) FROM numbers") == [2, 20]


async def test_local_settings_can_be_applied_again_after_reset_all(engine):
    async with open_session_transaction(engine, timeout_s=5) as (_, connection):
        await connection.execute(f"RESET ALL; {build_local_settings(7)}")
        assert await connection.fetchval("SHOW statement_timeout") == "7s"
        assert await connection.fetchval("SHOW idle_in_transaction_session_timeout") == "7s"


@pytest.mark.parametrize(("member", "expected"), [(asyncpg.DeadlockDetectedError(), True), (KeyError(), False)])
def test_error_is_classified_by_members_of_nested_exception_groups(member, expected):
    wrapper = RuntimeError()
    wrapper.__cause__ = ExceptionGroup("outer", [ValueError(), ExceptionGroup("inner", [member])])
    assert is_contention(wrapper) is expected
