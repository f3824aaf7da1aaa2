"""Runs the product under load and faults, checks the result, and exits 1 on any violation."""

import argparse
import json
import logging
import shutil
import sys
import tempfile
from pathlib import Path

import uvloop

from tests.chaos.broken import BREAKS
from tests.chaos.faults import KINDS
from tests.chaos.run import Run

EXAMPLES = 3


def count(text):
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number, 0 or more, not {text!r}")
    return int(text)


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=1)
    add("--faults", type=count, default=len(KINDS), help="default: each kind once")
    add("--operations", type=count, default=2000, help="the least number of distinct credits")
    add("--brokers", type=int, default=1, choices=(1, 3, 5))
    add("--copies", type=int, default=2, choices=(1, 2, 3), help="processes of each role")
    add("--kinds", nargs="+", default=list(KINDS), choices=KINDS, metavar="KIND", help=", ".join(KINDS))
    add("--outage", type=count, default=0, metavar="SECONDS", help="end with each server away for this long")
    add("--broken", nargs="+", choices=BREAKS, help="break these in the product, to see the checker catch them")
    add("--dir", type=Path, help="keep logs, data and report.json here; by default only a failed run's are kept")
    options = parser.parse_args()
    takeover_kinds = [kind for kind in options.kinds if kind.startswith("freeze_") and kind != "freeze_consumer"]
    if options.copies == 1 and takeover_kinds:
        parser.error(f"{', '.join(takeover_kinds)} need a second process: raise --copies, or leave them out of --kinds")
    if options.dir and options.dir.exists() and (options.dir.is_file() or any(options.dir.iterdir())):
        parser.error(f"--dir must be new or empty, and {options.dir} is not")
    return options


def show(report):
    print(f"Seed {report['seed']}, brokers: {report['brokers']}, {report['seconds']} seconds")
    for title in ("faults", "operations", "payouts", "duplicates absorbed", "load"):
        total = "" if title == "load" else f": {sum(report[title].values()):,}"
        print(f"\n{title.capitalize()}{total}")
        for name, number in report[title].items():
            print(f"  {name:<44}{number:>9,}")
    print(f"\nViolations: {sum(map(len, report['violations'].values())):,}")
    for kind, details in report["violations"].items():
        print(f"  {kind:<44}{len(details):>9,}", *details[:EXAMPLES], sep="\n    ")


def main():
    options = parse()
    directory = (options.dir or Path(tempfile.mkdtemp(prefix="counterfoil-chaos-"))).absolute()
    (directory / "logs").mkdir(parents=True)
    handlers = [logging.StreamHandler(), logging.FileHandler(directory / "logs" / "chaos.log")]
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(message)s", handlers=handlers)
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    log = logging.getLogger("chaos")
    log.setLevel(logging.INFO)
    log.info("seed %d, in %s", options.seed, directory)

    report = uvloop.run(Run(options, directory).report())
    (directory / "report.json").write_text(json.dumps(report, indent=2))
    show(report)
    if report["violations"]:
        sys.exit(f"\nFailed. Logs, data and report.json are in {directory}")
    if options.dir is None:
        shutil.rmtree(directory)


main()
