"""Runs the command line in a process forked from a server that has imported the libraries, which saves a second."""

import multiprocessing
import os
import sys
from pathlib import Path
from subprocess import CompletedProcess
from tempfile import TemporaryDirectory

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["__main__", "counterfoil.cli", "counterfoil.consumers.admin", "rich.table", "uvloop"])


def run_forked_cli(arguments, *, environment, directory, timeout_s):
    """Return what `subprocess.run` with captured text would. The process is killed after `timeout_s`."""
    with TemporaryDirectory() as output_directory:
        paths = Path(output_directory, "stdout"), Path(output_directory, "stderr")
        process = _context.Process(target=_run_main, args=(arguments, environment, directory, paths))
        process.start()
        process.join(timeout_s)
        process.kill()
        process.join()
        return CompletedProcess(arguments, process.exitcode, *(path.read_text() for path in paths))


def _run_main(arguments, environment, directory, output_paths):
    from counterfoil.cli import main

    os.environ.clear()
    os.environ.update(environment)
    os.chdir(directory)
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    for descriptor, path in enumerate(output_paths, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv = ["counterfoil", *arguments]
    main()
