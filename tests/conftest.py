"""Thin layers over the fixtures of Counterfoil's own pytest plugin."""

import pytest

from counterfoil.runtime import LIBRARY_SCHEMA, open_engine
from tests.support.policies import allow_everything
from tests.support.servers import Servers


def pytest_addoption(parser):
    parser.addoption(
        "--containers", dest="counterfoil_containers", action="store_true", help="short for --counterfoil-containers"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Give each file to one xdist worker, and each package too, so that its servers start once."""
    for item in items:
        directory = item.path.parent
        group = directory.name if (directory / "__init__.py").exists() else f"{directory.name}.{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session")
def servers(counterfoil_kafka, counterfoil_sandboxes):
    """Shared by all tests, so never stop or kill them: start your own for that."""
    return Servers(counterfoil_kafka, lambda name: counterfoil_sandboxes.create(name).url)


@pytest.fixture
def counterfoil_settings(counterfoil_settings, tmp_path):
    quick = {"lease_s": 2, "session_timeout_s": 2}
    return counterfoil_settings.model_copy(update=quick | {"policy_file": allow_everything(tmp_path)})


@pytest.fixture
def settings(counterfoil_settings):
    """An empty database, and topics and groups that no other test sees."""
    return counterfoil_settings


@pytest.fixture
async def engine(settings):
    """On the test's database, with the library's schema."""
    async with open_engine(settings) as opened:
        await LIBRARY_SCHEMA.migrate(opened)
        yield opened
