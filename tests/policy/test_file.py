import asyncio
import logging
import os
import threading
from itertools import count

import pytest

from counterfoil.gateway.policy import PolicyFile, file, parse_policy

GROUPS = {"credit": "credits"}
RULES = "rules: [{id: a, up_to: 500 EUR, then: allow}]\n"
BUDGETS = "budgets: [{id: b, per: tenant, max_count: 1, period: day}]\n"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "policy.yaml").write_text(RULES)
    return tmp_path / "policy.yaml"


async def test_a_change_counts_at_the_next_call_even_with_the_same_size_and_time(path):
    source = PolicyFile(path, GROUPS)
    first, before = await source.current(), path.stat()
    assert await source.current() is first
    path.write_text(RULES.replace("500", "100"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "100 EUR" in (await source.current()).text


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.unlink(), "No such file"),
        (lambda path: path.write_text(""), "empty"),
        (lambda path: path.write_text(RULES + "budget: []"), "line 2"),
        (lambda path: path.write_text(RULES + "blocked: [credt]"), "'credt' matches no registered action"),
        (lambda path: os.truncate(path, 2**33), "over 1,000,000 bytes"),
    ],
)
async def test_a_broken_file_is_no_policy_and_says_so_once_until_it_is_mended(path, damage, cause, caplog):
    caplog.set_level(logging.INFO, "counterfoil.policy")
    source = PolicyFile(path, GROUPS)
    version = (await source.current()).version
    damage(path)
    assert await source.current() is None
    await source.step()
    assert cause in (problem := source.problem)
    path.write_text(RULES)
    await source.step()
    await source.step()
    assert source.problem is None
    assert caplog.messages == [f"policy {version} is in force", problem, f"policy {version} is in force"]


async def test_no_path_or_a_directory_is_no_policy(tmp_path):
    for source, cause in (
        (PolicyFile(None, GROUPS), "COUNTERFOIL_POLICY_FILE"),
        (PolicyFile(tmp_path, GROUPS), "directory"),
    ):
        await source.step()
        assert await source.current() is None
        assert cause in source.problem


async def test_callers_wait_together_for_the_rest_of_a_half_written_file(path):
    source = PolicyFile(path, GROUPS)
    callers = [asyncio.create_task(source.current()) for _ in range(20)]
    await asyncio.sleep(0.03)
    callers.pop(0).cancel()
    path.write_text(RULES + BUDGETS)
    [policy] = set(await asyncio.gather(*callers))
    assert policy.text == RULES + BUDGETS


async def test_a_caller_never_gets_a_policy_that_was_replaced_before_it_asked(path, monkeypatch):
    parsing, replaced = threading.Event(), threading.Event()

    def slowly(data):
        parsing.set()
        replaced.wait(10)
        return parse_policy(data)

    monkeypatch.setattr(file, "parse_policy", slowly)
    source = PolicyFile(path, GROUPS)
    early = asyncio.create_task(source.current())
    await asyncio.to_thread(parsing.wait, 10)
    path.write_text(RULES + BUDGETS)
    replaced.set()
    policy = await source.current()
    assert policy is None or policy.text == RULES + BUDGETS
    await early


async def test_a_file_that_never_holds_still_is_no_policy(path):
    async def keep_writing():
        for number in count():
            path.write_text(f"{RULES}# {number}")
            await asyncio.sleep(0.005)

    source = PolicyFile(path, GROUPS)
    await source.current()
    writer = asyncio.create_task(keep_writing())
    await asyncio.sleep(0)
    assert await source.current() is None
    assert "keeps changing" in source.problem
    writer.cancel()
    path.write_text(RULES)
    assert (await source.current()).text == RULES
    assert source.problem is None
