"""Finds Java and PostgreSQL on this machine, or else fetches conda-forge's builds."""

import asyncio
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock
from rich.console import Console

from counterfoil.local.cache import programs_directory
from counterfoil.local.errors import LocalServerError

_OLDEST_JAVA = 25
_OLDEST_POSTGRES = 14
_FETCHED_POSTGRES = 17
_FETCHED_JAVA = 25

# Debian, Red Hat, Homebrew and Postgres.app all keep the server off the PATH.
_POSTGRES_PLACES = (
    "usr/lib/postgresql/*/bin/postgres",
    "usr/pgsql-*/bin/postgres",
    "opt/homebrew/opt/postgresql*/bin/postgres",
    "usr/local/opt/postgresql*/bin/postgres",
    "Applications/Postgres.app/Contents/Versions/*/bin/postgres",
)
_JAVA_PLACES = (
    "usr/lib/jvm/*/bin/java",
    "opt/homebrew/opt/openjdk*/bin/java",
    "usr/local/opt/openjdk*/bin/java",
)


def java_program(*, jdk: bool = False) -> Path:
    """A `java` of version 25 or later: JAVA_HOME's, the PATH's, another installed one, or conda-forge's.

    With `jdk`, one that has a compiler, and so can run a source file.
    """
    home = [Path(os.environ["JAVA_HOME"], "bin", "java")] if os.environ.get("JAVA_HOME") else []
    for java in (*home, *_installed("java", _JAVA_PLACES)):
        if _major_version(java) >= _OLDEST_JAVA and (not jdk or java.resolve().with_name("javac").exists()):
            return java.resolve()
    prefix = from_conda_forge(
        "openjdk",
        _FETCHED_JAVA,
        needed=f"{'JDK' if jdk else 'Java'} {_OLDEST_JAVA} or later",
        apt=f"openjdk-{_FETCHED_JAVA}-{'jdk' if jdk else 'jre'}-headless",
        brew=f"openjdk@{_FETCHED_JAVA}",
    )
    return prefix / "lib" / "jvm" / "bin" / "java"


def postgres_programs(major: int | None = None) -> Path:
    """The directory of PostgreSQL's programs. Existing data needs the `major` version that wrote it."""
    for postgres in _installed("postgres", _POSTGRES_PLACES):
        version = _major_version(postgres)
        if version == major or (major is None and version >= _OLDEST_POSTGRES):
            return postgres.resolve().parent
    prefix = from_conda_forge(
        "postgresql",
        major or _FETCHED_POSTGRES,
        needed=f"PostgreSQL {major}" if major else f"PostgreSQL {_OLDEST_POSTGRES} or later",
        apt=f"postgresql-{major}" if major else "postgresql",
        brew=f"postgresql@{major or _FETCHED_POSTGRES}",
    )
    return prefix / "bin"


def _installed(name: str, places: tuple[str, ...]) -> Iterator[Path]:
    if on_path := shutil.which(name):
        yield Path(on_path)
    for place in places:
        yield from sorted(Path("/").glob(place), reverse=True)


def _major_version(program: Path) -> int:
    """0 for a program that does not run. Java 8 rejects `--version`, and so counts as 0 too."""
    try:
        answer = subprocess.run([program, "--version"], capture_output=True, text=True, check=True, timeout=60)
    except OSError, subprocess.SubprocessError:
        return 0
    number = re.search(r"\d+", answer.stdout)
    return int(number[0]) if number else 0


def from_conda_forge(package: str, major: int, *, needed: str, apt: str, brew: str) -> Path:
    """The prefix of a package, fetched once. `needed`, `apt` and `brew` are for messages."""
    prefix = programs_directory() / f"{package}-{major}"
    # Packages have their prefix written into them, so an install cannot be staged and renamed.
    finished = prefix / ".finished"
    if finished.exists():
        return prefix
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{prefix}.lock"):
            if not finished.exists():
                Console(stderr=True).print(f"{needed} is not installed: fetching conda-forge's {package} {major}.")
                shutil.rmtree(prefix, ignore_errors=True)
                # In a thread of its own, because the caller's may be running an event loop.
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(asyncio.run, _install(f"{package} {major}.*", prefix)).result()
                finished.touch()
    except Exception as error:  # rattler's errors share no narrower base class
        command = f"brew install {brew}" if sys.platform == "darwin" else f"sudo apt-get install {apt}"
        raise LocalServerError(
            f"{needed} is not installed, and conda-forge's build could not be fetched ({error}). "
            f"Install it with: {command}"
        ) from error
    return prefix


async def _install(spec: str, prefix: Path) -> None:
    import rattler

    records = await rattler.solve(["conda-forge"], [spec], virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, execute_link_scripts=False, show_progress=sys.stderr.isatty())
