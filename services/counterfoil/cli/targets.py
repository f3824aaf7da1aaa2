"""Finds the consumers, actions and databases that a command's arguments name."""

import importlib
import os
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from counterfoil.consumers import Consumer
    from counterfoil.consumers.effects import Provider
    from counterfoil.gateway import Actions
    from counterfoil.runtime import Settings


ActionModules = Annotated[
    list[str] | None,
    typer.Option("--actions", metavar="MODULE", help="A module that declares actions. Default: COUNTERFOIL_ACTIONS."),
]

_LEDGER = "counterfoil.ledger:ledger"


def settings_of(target: str) -> Settings:
    """The built-in ledger may have a database of its own. A user's consumer of the same name does not share it."""
    from counterfoil.runtime import Settings

    return Settings().for_ledger() if target in ("ledger", _LEDGER) else Settings()


def databases() -> dict[str, Settings]:
    return settings_of("main").by_database()


async def on_gateway[T](function: Callable[..., Awaitable[T]], *arguments: Any, **options: Any) -> T:
    """Call it with an engine on the gateway's database."""
    from counterfoil.gateway import GATEWAY_SCHEMA
    from counterfoil.runtime import Settings, open_engine

    async with open_engine(Settings()) as engine:
        await GATEWAY_SCHEMA.require(engine)
        return await function(engine, *arguments, **options)


def load_consumer(target: str) -> Consumer:
    from counterfoil.consumers import Consumer
    from counterfoil.contracts import CounterfoilError

    if not isinstance(consumer := load_part(target), Consumer):
        raise CounterfoilError(f"{target} is a provider, which reads no topic")
    return consumer


def load_part(target: str) -> Consumer | Provider:
    """`ledger`, `gateway` or `MODULE:NAME`."""
    from counterfoil.consumers import Consumer
    from counterfoil.consumers.effects import Provider
    from counterfoil.contracts import CounterfoilError

    if target == "gateway":
        from counterfoil.gateway import ReceiptKeeper

        return ReceiptKeeper(load_actions(None))
    module_name, _, name = (_LEDGER if target == "ledger" else target).partition(":")
    if not module_name or not name:
        raise CounterfoilError(f"name a consumer as MODULE:NAME, `ledger` or `gateway`, not {target!r}")
    part = getattr(load_module(module_name), name, None)
    if not isinstance(part, Consumer | Provider):
        raise CounterfoilError(f"{module_name} has no Consumer or Provider called {name}")
    return part


def load_actions(modules: list[str] | None) -> Actions:
    """`credit`, and every action at the top level of these modules."""
    from counterfoil.gateway import Action, Actions

    return Actions(_declared(modules, Action))


def load_providers(modules: list[str] | None) -> list[Provider]:
    from counterfoil.consumers.effects import Provider

    return _declared(modules, Provider)


def _declared[T](modules: list[str] | None, kind: type[T]) -> list[T]:
    from counterfoil.consumers.effects import Provider
    from counterfoil.gateway import Action, ActionError

    found: list[object] = []
    for name in modules or os.environ.get("COUNTERFOIL_ACTIONS", "").replace(",", " ").split():
        declared = [each for each in vars(load_module(name)).values() if isinstance(each, Action | Provider)]
        if not declared:
            raise ActionError(f"{name} declares no action: decorate a function with @action(...)")
        found += declared
    return [each for each in dict.fromkeys(found) if isinstance(each, kind)]


def load_module(name: str) -> ModuleType:
    """A user's module may be in the current directory."""
    from counterfoil.contracts import CounterfoilError

    if not all(part.isidentifier() for part in name.split(".")):
        raise CounterfoilError(f"{name!r} is not a module's name, such as shop.billing")
    if not name.startswith("counterfoil."):
        sys.path.insert(0, str(Path.cwd()))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise CounterfoilError(f"could not import {name}: {error}") from None


def name_of(consumer: str) -> str:
    """For commands that need none of a consumer's code, and so take its name as well as MODULE:NAME."""
    return load_consumer(consumer).name if ":" in consumer else consumer
