"""Programs and npm packages that a few tests need."""

import hashlib
import json
import os
import shutil

import pytest
from filelock import FileLock

from counterfoil.local import ChildProcess, cache_directory, from_conda_forge


def installed(*names, package):
    """For a program that cannot be fetched. Without it CI fails, and any other run lists the test as not run."""
    for name in names:
        if path := shutil.which(name, path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin"):
            return path
    missing = f"NOT RUN: it needs {names[0]}, from Debian's package `{package}`"
    assert not os.environ.get("CI"), missing
    pytest.skip(missing)


def node_environment():
    if shutil.which("node") and shutil.which("npm"):
        return {}
    prefix = from_conda_forge("nodejs", 26, needed="Node.js with npm", apt="nodejs npm", brew="node")
    return {"PATH": f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}"}


def node_modules(name, version):
    """The folder in which an npm package is installed, once for each user."""
    manifest = json.dumps({"private": True, "dependencies": {name: version}}).encode()
    directory = cache_directory() / "npm" / hashlib.sha256(manifest).hexdigest()[:16]
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / "lock"):
        if not (finished := directory / ".finished").exists():
            (directory / "package.json").write_bytes(manifest)
            install = ["npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]
            npm = ChildProcess(install, log=directory / "npm.log", env=node_environment(), cwd=directory)
            npm.require_success(timeout_s=150)
            finished.touch()
    return directory / "node_modules"
