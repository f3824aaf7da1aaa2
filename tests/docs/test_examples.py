"""Follows the library's pages as a reader would: saves each Python file, and runs each shell block."""

import asyncio
import os
import re
import subprocess
import sys
from pathlib import Path

from counterfoil.runtime import open_engine
from tests.support.processes import ROOT, environment
from tests.support.shop import rows

PAGES = ["README.md", "docs/quickstart.md", "docs/failures.md", "docs/replay.md", "docs/deploys.md"]

RUN_THE_REST = """
import asyncio
from app import app
from archive import archive
from mailer import mailer
from totals import totals
from counterfoil.consumers import running
from counterfoil.runtime import Settings
from counterfoil.runtime import open_engine
from tests.support.shop import caught_up

async def main():
    async with app.router.lifespan_context(app), running(mailer, totals, archive), open_engine(Settings()) as engine:
        for name in ("wallets", "mailer", "totals", "archive"):
            await caught_up(engine, Settings(), name)

asyncio.run(main())
"""


async def test_the_examples_run_and_do_what_the_pages_say(settings, tmp_path):
    variables = os.environ | environment(settings)
    variables |= {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}

    async def shell(script):
        finished = await asyncio.to_thread(
            subprocess.run, ["sh", "-ec", script], cwd=tmp_path, env=variables, capture_output=True, text=True
        )
        assert finished.returncode == 0, script + finished.stderr
        return finished.stdout

    printed = ""
    for page in PAGES:
        text = (ROOT / page).read_text()
        for block in re.finditer(r"^```(python|sh)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
            if block[1] == "python":
                (tmp_path / re.findall(r"`(\w+\.py)`", text[: block.start()])[-1]).write_text(block[2])
            elif not block[2].startswith("make "):
                printed += await shell(block[2])
    assert "2501" in printed.splitlines()
    assert '"duplicate": 3' in printed

    async with open_engine(settings) as engine:
        await rows(engine, "CREATE TABLE totals AS SELECT 0 refunds")
        (tmp_path / "rest.py").write_text(RUN_THE_REST)
        assert (await shell("python rest.py")).count("alice was paid") == 2
        await rows(engine, "UPDATE totals SET refunds = 99")
        await shell("counterfoil rebuild totals:totals")
        assert await rows(engine, "TABLE totals") == [(2,)]


def test_every_link_between_pages_leads_somewhere():
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").glob("*.md")]:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), (page, target)
            text = linked.read_text() if anchor else ""
            headings = [re.sub(r"[^\w -]", "", line).strip().lower() for line in re.findall(r"^#+ .*", text, re.M)]
            assert not anchor or anchor.replace("-", " ") in [each.replace("-", " ") for each in headings], (
                page,
                anchor,
            )
