"""The first code on another host. execnet sends this file's text, so it runs whatever that host has installed."""

import hashlib
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any


def release() -> str:
    """A digest of our code, since two installations from git can have one version number."""
    spec = find_spec("pytest_llmperf")
    files = sorted(Path(spec.origin).parent.rglob("*.py")) if spec and spec.origin else []
    return hashlib.sha256(b"".join(each.read_bytes().replace(b"\r\n", b"\n") for each in files)).hexdigest()


def _enter(folder: str, wanted_release: str) -> str:
    """Returns what is wrong, if anything."""
    try:
        os.chdir(Path(folder).expanduser())
    except OSError:
        return f"There is no folder {folder}. Check the project out there, or name its place with //chdir=FOLDER."
    # As in an xdist worker. execnet sets the variables of a spec only after Python has started.
    paths = [str(Path.cwd()), *os.environ.get("PYTHONPATH", "").split(os.pathsep), *sys.path]
    sys.path[:] = dict.fromkeys(str(Path(each).absolute()) for each in paths)
    advice = "or name another Python with //python=PATH."
    for module, package in (("pytest_llmperf", "pytest-llmperf"), ("xdist", "pytest-xdist")):
        if not find_spec(module):
            return f"{sys.executable} lacks {package}. Install it there, {advice}"
    if release() != wanted_release:
        return f"{sys.executable} has another release of pytest-llmperf. Install the one that runs here, {advice}"
    return ""


def _main(channel: Any) -> None:
    if problem := _enter(*channel.receive()):
        channel.send(problem)
    else:
        from pytest_llmperf.runner.hosts import agent

        channel.send("")
        agent.serve(channel)


if __name__ == "__channelexec__":
    _main(globals()["channel"])
