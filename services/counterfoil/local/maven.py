"""Jars from Maven, checked against a pin file.

A pin file has one `group:artifact:version[:classifier] sha256` line for each jar, in classpath order.
"""

import hashlib
import re
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock
from rich.console import Console
from rich.progress import track

from counterfoil.local.cache import cache_directory
from counterfoil.local.errors import LocalServerError

if TYPE_CHECKING:
    from jgo.maven import Artifact

_PIN = re.compile(r"(\w[\w.+-]*(?::\w[\w.+-]*){2,3})\s+([0-9a-f]{64})")
_PARALLEL_DOWNLOADS = 8
_DOWNLOAD_TIMEOUT_S = 60


@dataclass(frozen=True)
class _Pin:
    coordinates: str
    sha256: str

    @property
    def jar(self) -> Path:
        name = "-".join(self.coordinates.split(":")[1:])
        return cache_directory() / "jars" / f"{name}-{self.sha256[:12]}.jar"

    def verify(self, file: Path, advice: str) -> None:
        if (actual := _sha256(file)) != self.sha256:
            raise LocalServerError(f"{self.coordinates} has SHA-256 {actual}, but {self.sha256} is pinned. {advice}")


def pinned_classpath(pin_file: Path) -> list[Path]:
    """The jars that `pin_file` lists, downloaded if need be. Every call checks every sum."""
    pins = _read_pins(pin_file)
    if not all(pin.jar.exists() for pin in pins):
        _download_missing(pins, f"Downloading {pin_file.stem}")
    for pin in pins:
        pin.verify(pin.jar, f"Delete {pin.jar} to download it again.")
    return [pin.jar for pin in pins]


def write_pins(pin_file: Path, roots: Sequence[str]) -> None:
    """Pins `roots` (each `group:artifact:version`) and everything they need at run time."""
    from jgo.maven import Dependency

    with tempfile.TemporaryDirectory() as repository:
        wanted = [Dependency(_artifact(root, Path(repository))) for root in roots]
        direct, transitive = wanted[0].context.resolver.resolve(wanted)
        lines = [f"# python -m counterfoil.local.pin {pin_file.name} {' '.join(roots)}"]
        for needed in [*direct, *transitive]:
            if needed.type == "jar" and needed.scope in (None, "compile", "runtime"):
                parts = (needed.groupId, needed.artifactId, needed.version, needed.classifier)
                lines.append(f"{':'.join(filter(None, parts))} {_sha256(needed.artifact.resolve())}")
    pin_file.write_text("\n".join(lines) + "\n")


def _read_pins(pin_file: Path) -> list[_Pin]:
    pins = []
    for number, line in enumerate(pin_file.read_text().splitlines(), start=1):
        if entry := line.partition("#")[0].strip():
            if not (match := _PIN.fullmatch(entry)):
                raise LocalServerError(f"{pin_file}, line {number}: expected `group:artifact:version sha256`.")
            pins.append(_Pin(*match.groups()))
    return pins


def _download_missing(pins: Sequence[_Pin], description: str) -> None:
    jars = pins[0].jar.parent
    jars.mkdir(parents=True, exist_ok=True)
    with FileLock(jars / "lock"), tempfile.TemporaryDirectory(dir=jars) as staging:
        missing = [pin for pin in dict.fromkeys(pins) if not pin.jar.exists()]
        pool = ThreadPoolExecutor(_PARALLEL_DOWNLOADS)
        try:
            downloads = [pool.submit(_download, pin, Path(staging)) for pin in missing]
            for download in track(downloads, description, console=Console(stderr=True), disable=not missing):
                download.result()
        finally:
            pool.shutdown(cancel_futures=True)


def _download(pin: _Pin, staging: Path) -> None:
    try:
        file = _artifact(pin.coordinates, staging).resolve()
    except (OSError, RuntimeError) as error:
        raise LocalServerError(f"Could not download {pin.coordinates}: {error}") from error
    # jgo writes in place and only warns of a bad checksum, so a jar enters the cache once it is checked.
    pin.verify(file, "The download was discarded.")
    file.replace(pin.jar)


def _artifact(coordinates: str, repository: Path) -> Artifact:
    # Imported here to keep it out of every warm start.
    from jgo.maven import MavenContext

    group, name, version, *classifier = coordinates.split(":")
    context = MavenContext(repo_cache=repository, local_repos=[], timeout=_DOWNLOAD_TIMEOUT_S)
    return context.project(group, name).at_version(version).artifact(*classifier)


def _sha256(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
