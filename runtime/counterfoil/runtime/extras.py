"""Tells a user who lacks an extra how to install it."""

import json
from importlib.metadata import distribution
from importlib.util import find_spec

from counterfoil.contracts import CounterfoilError

_WEB = ("fastapi", "httptools", "httpx", "jinja2", "uvicorn")
_MODULES = {
    "services": _WEB,
    "local": (*_WEB, "filelock", "jgo", "platformdirs", "psutil", "rattler"),
    "testing": ("testcontainers",),
    "mcp": ("httpx", "mcp"),
    "stripe": ("httpx", "stripe"),
}


def require_extra(extra: str) -> None:
    if not all(map(find_spec, _MODULES[extra])):
        raise CounterfoilError(f"this needs the `{extra}` extra. {_how_to_install(extra)}")


def _how_to_install(extra: str) -> str:
    # Never the bare name: on an index it could be a stranger's package. Installers record their source (PEP 610).
    match json.loads(distribution("counterfoil").read_text("direct_url.json") or "{}"):
        case {"url": url, "vcs_info": {"vcs": vcs, "commit_id": commit}}:
            return f'Run: pip install "counterfoil[{extra}] @ {vcs}+{url}@{commit}"'
        case {"url": url, "archive_info": _}:
            return f'Run: pip install "counterfoil[{extra}] @ {url}"'
    return f'In a clone, run: pip install ".[{extra}]"'
