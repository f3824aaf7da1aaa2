"""Puts the routes together, with health checks and the OpenAPI document."""

from collections.abc import Set
from importlib.metadata import version

from fastapi import Response
from fastapi.responses import RedirectResponse
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from sqlalchemy.ext.asyncio import AsyncEngine

from counterfoil.console import Console
from counterfoil.consumers.effects import Desk
from counterfoil.gateway import Gateway, Keyring, Watcher
from counterfoil.runtime import Supervisor
from counterfoil.runtime.metrics import Metrics
from counterfoil.runtime.probes import why_dead, why_unready
from counterfoil.system.web import shapes
from counterfoil.system.web.access import Callers
from counterfoil.system.web.accounts import add_account_routes
from counterfoil.system.web.effects import add_effect_routes
from counterfoil.system.web.intents import add_intent_routes
from counterfoil.system.web.lookups import add_lookup_routes
from counterfoil.system.web.memory import MemoryBudgetMiddleware
from counterfoil.system.web.observing import NO_NATIVE_TELEMETRY, Observing
from counterfoil.system.web.openapi import Api
from counterfoil.system.web.oversight import add_oversight_routes
from counterfoil.system.web.problems import MEDIA_TYPE, Problem, answer_with_problems
from counterfoil.system.web.proposing import add_proposing_routes
from counterfoil.system.web.reference_page import render_reference_page


def create_app(supervisor: Supervisor, metrics: Metrics | None, registry: CollectorRegistry | None) -> Api:
    """What every process serves."""
    app = Api(
        title="Counterfoil",
        version=version("counterfoil"),
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        telemetry=NO_NATIVE_TELEMETRY,
    )
    problem = {"description": "A problem", "content": {MEDIA_TYPE: {"schema": app.schema(shapes.Problem)}}}
    app.router.responses = {"4XX": problem, "5XX": problem}
    answer_with_problems(app)
    app.add_middleware(MemoryBudgetMiddleware)
    app.add_middleware(Observing, metrics)

    @app.get("/healthz")
    async def alive() -> shapes.Health:
        """Stays 200 while PostgreSQL or Kafka is away."""
        if why := why_dead(supervisor):
            raise Problem(503, "not_alive", why)
        return shapes.Health(status="ok")

    @app.get("/readyz")
    async def ready() -> shapes.Health:
        """Names the workers that are not ready. Only the log says why, since a reason can name hosts."""
        if why := why_unready(supervisor):
            raise Problem(503, "not_ready", why)
        return shapes.Health(status="ok")

    if registry is not None:
        # Not async: a user's own collector in the default registry may block.
        @app.get("/metrics", include_in_schema=False)
        def scrape() -> Response:
            return Response(generate_latest(registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        return render_reference_page(app.openapi())

    return app


def add_gateway(
    app: Api, gateway: Gateway, ledger: AsyncEngine, watcher: Watcher, desk: Desk, served_here: Set[str]
) -> None:
    callers = Callers(Keyring(gateway.engine))
    add_proposing_routes(app, gateway, callers)
    add_intent_routes(app, gateway, callers, watcher)
    add_oversight_routes(app, gateway, callers)
    add_effect_routes(app, desk, callers, served_here)
    add_account_routes(app, ledger, callers)
    add_lookup_routes(app, gateway.engine, ledger, callers)


def add_console(app: Api, console: Console) -> None:
    app.mount("/console", console)
    app.add_route("/console", lambda _: RedirectResponse("console/"), include_in_schema=False)
