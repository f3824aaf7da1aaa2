import re
import shlex
import subprocess

import pytest
import typer
import yaml
from typer.testing import CliRunner

from counterfoil.cli import app
from tests.support.processes import ROOT
from tests.support.programs import installed
from tests.support.shop import rows

RUNBOOK = (ROOT / "docs/runbook.md").read_text()
PLACE = 'consumer="c",topic="t",partition="0"'

# For each alert: series a minute apart, then the minutes at which it is quiet and those at which it fires.
CASES = {
    "OldestUnsent": ({"outbox_oldest_unsent_seconds{}": "0 90 0 90x5"}, [2, 4], [6]),
    "NoRelay": ({"relay_active{}": "1 0 1 0x5"}, [2, 4], [6]),
    "Lag": (
        {f"consumer_lag{{{PLACE}}}": "6000x40", 'consumer_lag{consumer="c",partition="1"}': "0x15 6000x20"},
        [15, 20],
        [27],
    ),
    "Stalled": (
        {f"consumer_lag{{{PLACE}}}": "1x20 0x9", f"consumer_position{{{PLACE}}}": "0+1x10 10x20"},
        [10, 29],
        [18],
    ),
    "RecordsExpiring": ({f"consumer_expiring{{{PLACE}}}": "0 3 0 3x9 0"}, [1, 6, 13], [9]),
    "StoppedPartition": ({'stopped_partitions{consumer="c"}': "0 0 1"}, [1], [2]),
    "DeadLetters": ({'dead_letters{owner="c"}': "0 2 0"}, [0, 2], [1]),
    "LongRetries": (
        {'parked_oldest_seconds{owner="c"}': "0+60x40", 'parked{owner="c",state="retrying"}': "1x25 0x15"},
        [18, 30],
        [22],
    ),
    "Holds": ({"holds{}": "0 1 0"}, [0, 2], [1]),
    "EffectsWaiting": (
        {
            'effects_oldest_seconds{type="t",state="scheduled"}': "0+60x30",
            'effects_oldest_seconds{type="t",state="held"}': "9000x60",
            'effects_oldest_seconds{type="u",state="unknown"}': "_x40 1000x10 stale",
        },
        [18, 38, 55],
        [22, 48],
    ),
    "Conflicts": ({'conflicts{consumer="c"}': "3x5 4x80"}, [4, 70], [7, 60]),
    "NotReady": ({'worker_ready{worker="w"}': "0 1 0x9"}, [4], [8]),
    "KafkaUnreachable": ({"kafka_up{}": "1 0 1 0x5"}, [2], [6]),
    "StaleMetrics": ({"backlog_age_seconds{}": "5 5 65 125 5"}, [2, 4], [3]),
    "NoMetrics": ({"database_up{}": "1 0 0 stale"}, [2], [6, 380]),
}


def printed(*arguments):
    return CliRunner().invoke(app, ["alerts", *arguments], catch_exceptions=False).stdout


def rules_in(text):
    return {rule["alert"].removeprefix("Counterfoil"): rule for rule in yaml.safe_load(text)["groups"][0]["rules"]}


def promtool_case(alert, series, quiet, firing):
    """Two replicas report each series, which must make one alert and not double a figure."""
    given = [
        {
            "series": f"counterfoil_{name}".replace("{", f'{{job="j",database="main",instance="{each}",'),
            "values": values,
        }
        for name, values in series.items()
        for each in "ab"
    ]
    count = f'count(ALERTS{{alertname="Counterfoil{alert}",alertstate="firing"}}) or vector(0)'
    expected = dict.fromkeys(quiet, 0) | dict.fromkeys(firing, 2 if alert == "NotReady" else 1)
    checks = [
        {"expr": count, "eval_time": f"{minute}m", "exp_samples": [{"labels": "{}", "value": value}]}
        for minute, value in expected.items()
    ]
    return {"name": alert, "interval": "1m", "input_series": given, "promql_expr_test": checks}


def test_each_alert_fires_when_it_should_and_only_then(tmp_path):
    promtool = installed("promtool", package="prometheus")
    (tmp_path / "rules.yaml").write_text(printed())
    assert rules_in(printed()).keys() == CASES.keys()
    cases = [promtool_case(alert, *case) for alert, case in CASES.items()]
    (tmp_path / "cases.yaml").write_text(yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": cases}))
    for command in (["check", "rules", "rules.yaml"], ["test", "rules", "cases.yaml"]):
        finished = subprocess.run([promtool, *command], cwd=tmp_path, capture_output=True, text=True)
        assert finished.returncode == 0, finished.stdout + finished.stderr


def test_each_alert_links_to_its_own_entry_and_is_documented():
    url = 'https://wiki.example.com/a: "b" \\1'
    rules = rules_in(printed("--runbook", url))
    entries = [f"{url}#{title.lower().replace(' ', '-')}" for title in re.findall(r"^## (.*)", RUNBOOK, re.M)]
    assert [rule["annotations"]["runbook_url"] for rule in rules.values()] == entries
    assert all(f"`{name}`" in (ROOT / "docs/monitoring.md").read_text() for name in rules)


@pytest.mark.parametrize("line", sorted(set(re.findall(r"`counterfoil ([^`]+)`", RUNBOOK))))
def test_the_runbooks_commands_exist_with_those_options(line):
    command, words = typer.main.get_command(app), shlex.split(line.replace("ID", "0" * 32))
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    assert not command.make_context("counterfoil", words).args


async def test_the_runbooks_query_runs(engine):
    assert await rows(engine, re.search(r"```sql(.*?)```", RUNBOOK, re.DOTALL)[1]) == []
