"""From pytest's flags and ini keys to the settings of a run."""

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import pytest

from pytest_llmperf.plugin.options import flag
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.runner import settings
from pytest_llmperf.runner.hosts import flags
from pytest_llmperf.runner.settings import Hosts, Settings

_T = TypeVar("_T")
_THIS_HOST = re.compile(r"(\d+\*)?popen")


def read_settings(config: pytest.Config) -> Settings:
    debugging = _debugging(config)
    timeout_s = _first(config, "timeout", settings.parse_seconds)
    return Settings(
        update=config.getoption("llmperf_update"),
        root=str(config.rootpath),
        baselines=str(read_path(config, "baselines") or config.rootpath / "baselines"),
        machine=_first(config, "machine", settings.parse_machine),
        tolerances=tuple(_layers(config, "tolerance", settings.parse_tolerance)),
        processes=_first(config, "processes", settings.parse_processes),
        budget_s=_first(config, "budget", settings.parse_seconds),
        timeout_s=None if debugging or timeout_s == 0 else timeout_s or settings.DEFAULT_TIMEOUT_S,
        strict=_switch(config, "strict"),
        fail_inconclusive=_switch(config, "fail_inconclusive"),
        in_process=debugging or _switch(config, "in_process"),
        against=tuple(config.getoption("llmperf_against") or config.getini("llmperf_against")),
        confirm=_first(config, "confirm", settings.parse_confirm) is not False,
        build=_first(config, "build", str),
        hosts=read_hosts(config),
    )


def read_hosts(config: pytest.Config) -> Hosts | None:
    """`None` if `--tx` names only local processes. It is read as the user gave it, since `-n` overwrites it."""
    given = vars(config.known_args_namespace)
    named = [] if given.get("numprocesses") == 0 else given.get("tx") or []
    if all(map(_THIS_HOST.fullmatch, named)):
        return None
    ini_file, shown = (
        str(config.inipath) if config.inipath else None,
        flags.shown(list(map(str, config.invocation_params.args))),
    )
    return Hosts(tuple(named), tuple(given.get("px") or ()), ini_file, shown)


def read_shard(config: pytest.Config) -> tuple[int, int] | None:
    return _first(config, "shard", settings.parse_shard)


def read_path(config: pytest.Config, name: str) -> Path | None:
    """A flag's path starts where pytest was run, and an ini key's at the rootdir."""
    base = config.invocation_params.dir if config.getoption(f"llmperf_{name}") else config.rootpath
    return _first(config, name, lambda text: base / Path(text).expanduser())


def _switch(config: pytest.Config, name: str) -> bool:
    return bool(config.getoption(f"llmperf_{name}") or _ini(config, name))


def _first(config: pytest.Config, name: str, parse: Callable[[str], _T]) -> _T | None:
    return next(iter(_layers(config, name, parse)), None)


def _layers(config: pytest.Config, name: str, parse: Callable[[str], _T]) -> list[_T]:
    """The flag's value, then the ini key's, where each is set."""
    found = []
    for source, text in ((flag(name), config.getoption(f"llmperf_{name}")), (f"llmperf_{name}", _ini(config, name))):
        try:
            found += [] if text in (None, "") else [parse(str(text).strip())]
        except InputError as error:
            raise pytest.UsageError(f"{source}: {error}") from None
    return found


def _ini(config: pytest.Config, name: str) -> object:
    try:
        return config.getini(f"llmperf_{name}")
    except (TypeError, ValueError) as error:
        raise pytest.UsageError(f"llmperf_{name}: {error}. In TOML, put a number in quotes.") from None


def _debugging(config: pytest.Config) -> bool:
    """A debugger cannot follow into a worker."""
    asked = config.getoption("usepdb", False) or config.getoption("trace", False)
    stepping = "bdb" in getattr(sys.gettrace(), "__module__", "")
    attached = "pydevd" in sys.modules and sys.modules["pydevd"].get_global_debugger() is not None
    return bool(asked or stepping or attached)
