"""How a runner gets pytest-llmperf, going by where this copy came from.

It is not on PyPI, so its bare name could bring a stranger's package.
"""

import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from pytest_llmperf.environments.distributions import OURS
from pytest_llmperf.machine import packages
from pytest_llmperf.machine.distribution import Origin
from pytest_llmperf.machine.text_files import shown
from pytest_llmperf.scaffold.dependencies import Dependencies
from pytest_llmperf.scaffold.project import Project

# No account can have this name, so a workflow that is pushed as it is runs nobody's code.
_OWNER = "_OWNER_"
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")
# Some hosts keep a token in the path. Mistaking a folder for one only makes the user set a secret.
_TOKEN = re.compile(r"/(?=[^/]*[\dA-Z])[^/]{16,}/")


@dataclass(frozen=True)
class OwnSource:
    action: str | None = None
    """For `uses:`."""
    installs: tuple[str, ...] = ()
    """The arguments of each `pip install`, as shell text."""
    secret: str | None = None
    """The variable that they read."""
    note: str | None = None


def of(project: Project, dependencies: Dependencies, workflow: Path) -> OwnSource:
    ours = packages.distributions().get(OURS)
    origin = ours.origin if ours else Origin(Path(__file__).parents[2].as_uri())
    is_listed = OURS in dependencies.names
    if origin.path and not origin.vcs_info and project.tracks(origin.path):
        place = Path(os.path.relpath(origin.path / origin.subdirectory, project.folder)).as_posix()
        return OwnSource(installs=() if is_listed else (shlex.quote(f"./{place}"),))
    if origin.path or urlsplit(origin.url).hostname in _THIS_MACHINE:
        return _local(origin, workflow, is_listed=is_listed)
    if source := _on_github(origin):
        return source
    if is_listed:
        return OwnSource()
    if ours and not origin.url:
        # No installer notes which index, or whether it was a folder of wheels. The second adds the dependencies.
        pin, secret = f"{OURS}=={ours.version}", "LLMPERF_INDEX_URL"
        note = f"{OURS} came from an index, and is not on PyPI. {_add(secret, 'the address of that index')}"
        return OwnSource(None, (f"--no-deps --index-url {_value(secret)} {pin}", pin), secret, note)
    return _at_address(origin)


def _local(origin: Origin, workflow: Path, *, is_listed: bool) -> OwnSource:
    problem = f"{OURS} came from this machine, where a runner cannot get it."
    if is_listed:
        address = f"{OURS} @ git+https://github.com/OWNER/{OURS}"
        return OwnSource(note=f"{problem} Among the project's dependencies, replace it with an address: {address}")
    note = f"{problem} In {shown(workflow)}, replace {_OWNER} with the GitHub account that holds it."
    return OwnSource(f"{_OWNER}/{OURS}@{origin.vcs_info.get('commit_id', 'main')}", note=note)


def _on_github(origin: Origin) -> OwnSource | None:
    address = urlsplit(origin.url)
    repository = re.fullmatch(r"/([\w.-]+/[\w.-]+?)(\.git)?/?", address.path)
    if not (address.hostname == "github.com" and origin.vcs_info and repository):
        return None
    action = "/".join(filter(None, (repository[1], origin.subdirectory.strip("/"))))
    note = f"If {repository[1]} is private, let this repository use its action: Settings > Actions > General > Access."
    return OwnSource(f"{action}@{origin.vcs_info.get('commit_id')}", note=note if address.username else None)


def _at_address(origin: Origin) -> OwnSource:
    address = urlsplit(origin.url)
    has_token = address.hostname != "github.com" and _TOKEN.search(address.path)
    if address.scheme in ("http", "https") and not ("@" in address.netloc or address.query or has_token):
        return OwnSource(installs=(shlex.quote(f"{OURS} @ {origin.pinned(origin.url.partition('#')[0])}"),))
    secret = "LLMPERF_URL"
    what = "an address that pip can install it from"
    note = f"{OURS} came from {address.hostname}, and its address may need a credential. {_add(secret, what)}"
    return OwnSource(None, (_value(secret),), secret, note)


def _add(secret: str, what: str) -> str:
    return f"Give the repository a secret {secret}, with {what}."


def _value(secret: str) -> str:
    return f'"${{{secret}:?Add this secret to the repository}}"'
