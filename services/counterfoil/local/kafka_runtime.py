"""Runs Kafka's Java programs, and caches what makes the next start quicker."""

import base64
import hashlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from counterfoil.local.cache import cache_directory
from counterfoil.local.kafka_settings import Node, write_settings
from counterfoil.local.maven import pinned_classpath
from counterfoil.local.process import ChildProcess
from counterfoil.local.programs import java_program

PIN_FILE = Path(__file__).with_name("kafka.pins")

_CLASS_ARCHIVE = "classes.jsa"
_EXIT_AFTER_SIGTERM = 143
_JVM_OPTIONS = (
    "-Xms256m",
    "-Xmx768m",
    "-XX:+UseParallelGC",
    "-XX:+ExitOnOutOfMemoryError",
    "-XX:-UsePerfData",
    "-Djava.awt.headless=true",
    "-Djava.net.preferIPv4Stack=true",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    "-Dorg.slf4j.simpleLogger.showDateTime=true",
    "-Dorg.slf4j.simpleLogger.dateTimeFormat=HH:mm:ss.SSS",
)


def new_kafka_id() -> str:
    # Kafka's tools would read an id that starts with a dash as an option.
    return base64.urlsafe_b64encode(b"\x08" + uuid.uuid4().bytes[1:]).decode().rstrip("=")


class KafkaRuntime:
    """A Java and the pinned jars, fetched if need be."""

    def __init__(self) -> None:
        self._java = java_program()
        jars = pinned_classpath(PIN_FILE)
        self._classpath = os.pathsep.join(map(str, jars))
        versions = [(str(file), file.stat().st_mtime_ns) for file in (self._java, *jars)]
        self._cache = cache_directory() / "kafka" / hashlib.sha256(repr(versions).encode()).hexdigest()[:16]
        self._cache.mkdir(parents=True, exist_ok=True)

    def start_broker(self, node: Node, settings_file: Path) -> ChildProcess:
        arguments = [*self._class_archive_options(node), "kafka.Kafka", str(settings_file)]
        return self._run(f"Kafka broker {node.id}", node.directory, arguments)

    def stop_broker(self, node: Node, broker: ChildProcess) -> None:
        status = broker.stop(timeout_s=60)
        written = node.directory / _CLASS_ARCHIVE
        # A half-written archive can crash the JVM that maps it, so only a clean exit's is kept.
        if status == _EXIT_AFTER_SIGTERM and written.exists():
            with FileLock(self._cache / "lock"):
                staging = shutil.move(written, self._cache / "classes.incomplete")
                Path(staging).replace(self._cache / _CLASS_ARCHIVE)

    def format(self, node: Node, cluster_id: str) -> None:
        """Gives a new node its storage: a copy of what Kafka's own tool once made, under a new identity."""
        staging = node.directory / "data.incomplete"
        shutil.rmtree(staging, ignore_errors=True)
        shutil.copytree(self._formatted_storage(), staging)
        (staging / "meta.properties").write_text(
            f"version=1\ncluster.id={cluster_id}\nnode.id={node.id}\ndirectory.id={new_kafka_id()}\n"
        )
        staging.rename(node.directory / "data")

    def _class_archive_options(self, node: Node) -> list[str]:
        """The first broker to stop cleanly saves its parsed classes (AppCDS), and later ones map them."""
        (node.directory / _CLASS_ARCHIVE).unlink(missing_ok=True)
        if (archive := self._cache / _CLASS_ARCHIVE).exists():
            return [f"-XX:SharedArchiveFile={archive}"]
        # A dynamic archive extends the JDK's base archive, which some builds omit.
        if node.id == 0 and (self._java.parents[1] / "lib" / "server" / "classes.jsa").exists():
            return [f"-XX:ArchiveClassesAtExit={_CLASS_ARCHIVE}", "-Xlog:cds*=off"]
        return []

    def _formatted_storage(self) -> Path:
        formatted = self._cache / "formatted"
        with FileLock(self._cache / "lock"):
            if not formatted.exists():
                with tempfile.TemporaryDirectory(dir=self._cache) as scratch:
                    # Formatting binds no port and records none.
                    node = Node(0, Path(scratch), port=1, controller_port=2)
                    options = [
                        "--config",
                        str(write_settings(node, [node], {})),
                        "--cluster-id",
                        new_kafka_id(),
                    ]
                    tool = ["-XX:TieredStopAtLevel=1", "kafka.tools.StorageTool", "format", *options]
                    self._run("Kafka's storage tool", node.directory, tool).require_success(timeout_s=120)
                    (node.directory / "data").rename(formatted)
        return formatted

    def _run(self, name: str, directory: Path, arguments: Sequence[str | Path]) -> ChildProcess:
        command: list[str | Path] = [self._java, *_JVM_OPTIONS, "-cp", self._classpath, *arguments]
        return ChildProcess(command, name=name, log=directory / "kafka.log", cwd=directory)
