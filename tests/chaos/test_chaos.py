import json
import subprocess
import sys
from unittest import mock

import pytest

from counterfoil.runtime import FAULT_POINTS
from tests.chaos.broken import BREAKS
from tests.chaos.faults import KINDS
from tests.chaos.schedule import draw
from tests.support.processes import ROOT


def chaos(directory, arguments):
    """The exit status, the report, and all that was printed."""
    command = [sys.executable, "-m", "tests.chaos", "--dir", directory, *arguments.split()]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert (directory / "report.json").exists(), done.stdout
    return done.returncode, json.loads((directory / "report.json").read_text()), done.stdout


def test_a_seed_fixes_the_schedule():
    assert draw(7, 200, list(KINDS)) == draw(7, 200, list(KINDS)) != draw(8, 200, list(KINDS))


def test_a_full_schedule_aims_every_kind_at_each_of_its_targets():
    aimed = {(fault.kind, fault.target) for fault in draw(7, 200, list(KINDS))}
    assert aimed == {(kind, target) for kind, (_, targets) in KINDS.items() for target in targets}


@pytest.mark.parametrize("name", BREAKS)
def test_broken_build_patches_attributes_that_exist(name):
    try:
        BREAKS[name]()
    finally:
        mock.patch.stopall()


# Longer than the suite's own deadlines, so that a stuck system is reported with its cause.
@pytest.mark.timeout(420)
def test_the_guarantees_hold_through_each_kind_of_fault(tmp_path):
    status, report, output = chaos(tmp_path, "--seed 1 --operations 2000")

    assert (status, report["violations"]) == (0, {}), output
    assert report["faults"] == dict.fromkeys([*KINDS, *FAULT_POINTS], 1)
    assert sum(report["operations"].values()) >= 2000
    assert report["operations"].keys() == {"fulfilled", "unknown_account", "currency_mismatch"}
    assert report["payouts"].keys() == {"fulfilled", "refused", "denied", "held"}
    assert report["load"]["payouts sent again"] > 0
    assert report["load"]["attempts reclaimed"] > 0
    assert sum(report["duplicates absorbed"].values()) > 0
    assert report["load"]["steps handled on a retry"] > 0
    assert report["load"]["steps of an added type"] > 0
    assert report["load"]["keys that changed partition"] > 0
    assert report["load"]["transactions rolled back"] > 0


@pytest.mark.sabotage
@pytest.mark.parametrize(
    ("broken", "faults", "caught", "not_blamed"),
    [
        ("dedupe", "--kinds relay.after_ack --faults 2", {"doubled"}, {"lost", "delivered_out_of_order"}),
        # Payouts pass no relay, so these two can share a run.
        (
            "ordering resend",
            "--faults 0 --kinds kill_relay",
            {"delivered_out_of_order", "handled_out_of_order", "paid_twice"},
            {"lost"},
        ),
        ("acknowledgement", "--kinds kill_relay --faults 2", {"lost"}, {"doubled", "paid_twice"}),
    ],
    ids=["dedupe", "ordering and resend", "acknowledgement"],
)
def test_the_checker_catches_a_broken_build(tmp_path, broken, faults, caught, not_blamed):
    status, report, output = chaos(tmp_path, f"--broken {broken} {faults} --copies 1 --operations 200")

    assert status == 1, output
    assert caught <= report["violations"].keys(), output
    assert not not_blamed & report["violations"].keys(), output
