import pytest

from counterfoil.runtime import connector, stalled_backends, watchdog
from tests.failover.network import get_database_port, open_proxy
from tests.managed.bouncer import bouncer_before


@pytest.fixture(autouse=True)
def short_timeouts(monkeypatch):
    monkeypatch.setattr(watchdog, "CHECK_INTERVAL_S", 0.15)
    monkeypatch.setattr(watchdog, "CHECK_TIMEOUT_S", 1)
    monkeypatch.setattr(connector, "NEXT_HOST_DELAY_S", 0.1)
    monkeypatch.setattr(stalled_backends, "AUTOCOMMIT_TIMEOUT_S", 1)


@pytest.fixture(params=["direct", "pgbouncer"])
def routed_settings(request, settings):
    """The test's database, reached directly and then through PgBouncer in transaction mode."""
    if request.param == "direct":
        yield settings
    else:
        with bouncer_before(settings) as pgbouncer:
            yield pgbouncer.settings


@pytest.fixture
async def proxy(routed_settings):
    async with open_proxy(get_database_port(routed_settings)) as opened:
        yield opened
