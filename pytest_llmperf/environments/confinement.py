"""The limits of a side that runs other code than the working tree's. It writes only to its own folders and to caches.

Linux's Landlock holds all of its processes to them. Without that, an audit hook holds those that are Python.
"""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from pytest_llmperf.environments.checkouts import Checkout
from pytest_llmperf.environments.environment import Environment
from pytest_llmperf.environments.workspace import Workspace
from pytest_llmperf.machine import caches, user_cache
from pytest_llmperf.machine.startup import landlock
from pytest_llmperf.machine.startup import llmperf_audit as audit

Services = Literal["any", "of_native_code", "none"]
"""Those outside its own processes that it may connect to. Our own client and a hub always may."""

_WAYS_TO_A_HUB = ("HF_ENDPOINT", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "http_proxy", "https_proxy", "all_proxy")
_DNS, _HTTPS = 53, 443


def confined(
    environment: Environment,
    checkout: Checkout,
    workspace: Workspace,
    services: Services,
    replaced: Iterable[Path] = (),
) -> Environment:
    """`replaced` are installed files in whose place it has others."""
    temporary, file = workspace.new_temporary_folder(), workspace.new_folder("limits") / "limits"
    inherited = {**os.environ, **environment.variables}
    moved = {name: new for name, value in inherited.items() if (new := checkout.moved(value)) != value}
    variables = {**environment.variables, **moved, **_cache_variables(workspace, checkout)}
    variables |= {"TMPDIR": str(temporary), audit.LIMITS: str(file)}
    limits: Mapping[str, Iterable[object]] = {
        "root": [checkout.root],
        "write": [checkout.folder, temporary, *_writable_caches(checkout.root)],
        "device": ["/dev", "/proc"],
        "hide": _hidden([*(checkout.root / name for name in (*checkout.edited, *checkout.built)), *replaced]),
        "borrowed": checkout.borrowed,
        "built": checkout.built,
        "offline": [""] * (services != "any"),
        "port": _harmless_ports() if services == "none" else (),
        "landlock": [""] * bool(landlock.version()),
    }
    file.write_bytes(b"".join(audit.as_entry(kind, str(each)) for kind, entries in limits.items() for each in entries))
    launcher = [sys.executable, "-E", "-S", "-B", landlock.__file__] if landlock.version() else []
    return replace(environment, launcher=launcher, variables=variables)


def _hidden(todays: Iterable[Path]) -> Iterator[Path]:
    """An old side that reaches for today's work must fail, and not run it."""
    for path in (each.parent.resolve() / each.name for each in todays):
        yield path
        if path.suffix == ".py":
            yield path.parent / "__pycache__"


def _writable_caches(root: Path) -> Iterator[str]:
    """The project may lie within one. Of one within the project, the checkout has a copy."""
    for cache in (*caches.every(), Path("/dev/shm")):
        if cache.is_relative_to(root) and not user_cache.is_at(cache):
            continue
        with suppress(OSError):
            if cache in (caches.of_the_user()[0], *caches.named()):
                cache.mkdir(parents=True, exist_ok=True)
            yield from landlock.all_but({str(root)}, str(cache))


def _cache_variables(workspace: Workspace, checkout: Checkout) -> dict[str, str]:
    """The user's compiler caches stay where they are, although the temporary folder moves.

    But torch keeps an extension by its name alone, so the sides would load each other's.
    """
    places = {"TORCH_EXTENSIONS_DIR": workspace.extensions / (checkout.commit or "copy")}
    for name, place in caches.with_own_places().items():
        is_writable = place.exists() and not place.is_relative_to(checkout.root)
        places[name] = place if is_writable else workspace.cache / "compilers" / name
    return {name: str(place) for name, place in places.items()}


def _harmless_ports() -> Iterator[int]:
    yield from (_DNS, _HTTPS)
    for address in filter(None, map(os.environ.get, _WAYS_TO_A_HUB)):
        with suppress(ValueError):
            yield urlsplit(address if "//" in address else f"//{address}").port or 80
