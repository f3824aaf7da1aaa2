import asyncio
import shutil
from secrets import token_hex

import pytest

from counterfoil.local import LocalPostgres
from tests.managed.secured import PASSWORD, Certificates, changed, secured_kafka, set_scram_passwords


@pytest.fixture(scope="package")
def certificates(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="package")
def kafka(tmp_path_factory, certificates):
    with secured_kafka(tmp_path_factory.mktemp("secured"), certificates) as started:
        asyncio.run(set_scram_passwords(started.bootstrap))
        yield started


@pytest.fixture
def administrator(settings, kafka):
    return changed(settings, kafka_bootstrap=kafka.bootstrap)


@pytest.fixture
def app(settings, kafka, certificates):
    """Logs in with SCRAM over TLS, and has no right yet."""
    return changed(
        settings,
        kafka_bootstrap=kafka.bootstrap_of("LOGIN"),
        kafka_ca_file=certificates["ca.pem"],
        kafka_sasl_mechanism="SCRAM-SHA-512",
        kafka_username="app",
        kafka_password=PASSWORD,
    )


@pytest.fixture(scope="package")
def postgres(tmp_path_factory, certificates):
    """A second server, with TLS, which a test may reconfigure if it puts things back."""
    server = LocalPostgres(tmp_path_factory.mktemp("postgres"), settings={"shared_buffers": "16MB"})
    with server:
        data = server.directory / "data"
    for name in ("server.crt", "server.key"):
        shutil.copy(certificates[name], data / name)
        shutil.chown(data / name, data.stat().st_uid)
        (data / name).chmod(0o600)
    with (data / "postgresql.conf").open("a") as config:
        config.write("ssl = on\n")
    with server:
        yield server


@pytest.fixture
def elsewhere(settings, postgres):
    """On an empty database of the second server."""
    return changed(settings, database_url=postgres.create_database(f"t{token_hex(5)}"))
