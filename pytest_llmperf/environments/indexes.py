"""Where packages come from. uv reads its own settings but none of pip's, so those are translated for it."""

import configparser
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
import platformdirs
from packaging.markers import Marker
from packaging.utils import canonicalize_name
from platformdirs.unix import Unix

from pytest_llmperf.machine.distribution import Origin
from pytest_llmperf.machine.text_files import BadFileError, read_text

_PYPI = "https://pypi.org/simple"
_TRUE = ("1", "true", "yes", "on", "y", "t")
# These would change which version of a package is installed, or where.
_DROPPED = ("UV_CONSTRAINT", "UV_OVERRIDE", "UV_EXCLUDE", "UV_COMPILE_BYTECODE")
_TWINS = {
    "cert": "SSL_CERT_FILE",
    "client-cert": "SSL_CLIENT_CERT",
    "proxy": "ALL_PROXY",
}


@dataclass
class Indexes:
    """What the command line and requirements files ask for. It comes before pip's and uv's settings."""

    index_url: str | None = None
    extra_index_urls: list[str] = field(default_factory=list)
    find_links: list[str] = field(default_factory=list)
    trusted_hosts: list[str] = field(default_factory=list)
    no_index: bool = False
    offline: bool = False
    wheels_only: bool = False
    """And each package from the first index that has its name."""
    deadline_s: float | None = None
    """On the monotonic clock."""
    locked: dict[str, str] = field(default_factory=dict)
    """By `name==version`, the index or the folder of wheels that a lock file took it from."""
    chosen: dict[str, str] = field(default_factory=dict)
    """By name, the index to look in first."""


def by_package() -> dict[str, list[str]]:
    """The indexes that a uv project names for single packages, as is usual for torch. `uv pip` would not ask them."""
    settings, found = _uv_settings(), {}
    with suppress(LookupError, TypeError, AttributeError, ValueError):  # uv reports what is wrong with its file.
        urls = {index.get("name"): index["url"] for index in settings["index"]}
        for name, sources in settings["sources"].items():
            found[str(canonicalize_name(name))] = [
                urls[source["index"]]
                for source in (sources if isinstance(sources, list) else [sources])
                if source.get("index") in urls.keys() - {None}
                and ("marker" not in source or Marker(source["marker"]).evaluate())
            ]
    return found


def pooled(asked: Indexes) -> list[str]:
    """All of the user's indexes, if a package may come from any that has it, as with pip. Else none."""
    flags, environment = for_uv(replace(asked, wheels_only=False))
    own = _uv_settings()
    if "--no-index" in flags or "unsafe" not in str(environment.get("UV_INDEX_STRATEGY") or own.get("index-strategy")):
        return []
    tables = [each for each in own.get("index", ()) if isinstance(each, dict) and not each.get("explicit")]
    in_files = own.get("extra-index-url")
    extra = [each.get("url") for each in tables] + (in_files if isinstance(in_files, list) else [])
    extra += f"{environment.get('UV_INDEX', '')} {environment.get('UV_EXTRA_INDEX_URL', '')}".split()
    is_replaced = any(each.get("default") for each in own.get("index", ()) if isinstance(each, dict))
    default = environment.get("UV_DEFAULT_INDEX") or own.get("index-url") or (None if is_replaced else _PYPI)
    return list(dict.fromkeys(filter(None, [*extra, default])))


def for_uv(asked: Indexes, first: Sequence[str] = ()) -> tuple[list[str], dict[str, str]]:
    """uv's flags and environment. Addresses go in the environment, which other users cannot list."""
    environment = {name: value for name, value in os.environ.items() if name not in _DROPPED} | {"UV_NO_WRAP": "1"}
    pip, own = _pip_settings(), _uv_settings()

    def extend(variable: str, separator: str, values: list[str]) -> None:
        if values:
            environment[variable] = separator.join(filter(None, [environment.get(variable), *values]))

    has_default = own.keys() & {"index-url", "default-index"} or any(
        isinstance(index, dict) and index.get("default") for index in own.get("index", ())
    )
    if url := asked.index_url or (None if has_default else pip.get("index-url")):
        environment.pop("UV_INDEX_URL", None)
        environment["UV_DEFAULT_INDEX"] = url
    extra = asked.extra_index_urls + pip.get("extra-index-url", "").split()
    extend("UV_EXTRA_INDEX_URL", " ", extra)
    if extra and "index-strategy" not in own:  # pip takes the best release of all indexes, and uv the first index's.
        environment["UV_INDEX_STRATEGY"] = "unsafe-best-match"
    # pip passes over a folder that is not there, and uv stops.
    links = [link for link in map(os.path.expanduser, pip.get("find-links", "").split()) if _is_there(link)]
    extend("UV_FIND_LINKS", ",", [_address(link) for link in [*filter(_is_flat, first), *asked.find_links, *links]])
    if named := [url for url in first if not _is_flat(url)]:
        environment["UV_INDEX"] = " ".join([*named, environment.get("UV_INDEX", "")]).strip()
    if len(named) > 1:  # Each has its own build of the package, so the first must not hide the others.
        environment["UV_INDEX_STRATEGY"] = "unsafe-first-match"
    extend("UV_INSECURE_HOST", " ", asked.trusted_hosts + pip.get("trusted-host", "").split())
    for key, variable in _TWINS.items():
        if key in pip:
            environment.setdefault(variable, pip[key])
    if pip.get("keyring-provider") in ("import", "subprocess") and "keyring-provider" not in own:
        environment["UV_KEYRING_PROVIDER"] = "subprocess"  # uv has no other way to ask it.
    no_index = asked.no_index or any(str(each.get("no-index")).lower() in _TRUE for each in (pip, own))
    environment |= {"UV_INDEX_STRATEGY": "first-index"} if asked.wheels_only else {}
    return ["--no-index"] * no_index + ["--only-binary=:all:"] * asked.wheels_only, environment


def _is_flat(url: str) -> bool:
    """A folder that holds the archives themselves, and no page for each package."""
    folder = Origin(url).path
    return bool(folder and (any(folder.glob("*.whl")) or any(folder.glob("*.tar.gz"))))


def _is_there(link: str) -> bool:
    return "://" in link or Path(link).exists()


def _address(link: str) -> str:
    """A comma in a folder's name would split it."""
    return link if "://" in link else Path(link).resolve().as_uri().replace(",", "%2C")


def _pip_settings() -> dict[str, str]:
    """A later file wins, a command's section wins over the global one, and variables win over all."""
    parser = configparser.RawConfigParser(strict=False)
    for path in filter(Path.is_file, _pip_files()):
        try:
            parser.read_string(read_text(path))
        except configparser.Error:  # Its message quotes the line, which may hold a password.
            raise BadFileError(path, None, "not valid as pip's configuration. Try `pip config list`.") from None
    pairs = [pair for section in ("global", "install") if section in parser for pair in parser.items(section)]
    in_files = {name.replace("_", "-").removeprefix("--"): value for name, value in pairs if value}
    return in_files | _variables("PIP_")


def _pip_files() -> Iterator[Path]:
    chosen = os.environ.get("PIP_CONFIG_FILE")
    if chosen == os.devnull:
        return
    name = "pip.ini" if sys.platform == "win32" else "pip.conf"
    yield from (folder / name for folder in _system_folders("pip"))
    yield Path("/etc", name)
    if not (chosen and Path(chosen).exists()):
        yield Path.home() / ".pip" / name
        yield Path.home() / "Library/Application Support/pip" / name
        yield _user_folder("pip") / name
    yield Path(sys.prefix, name)
    if chosen:
        yield Path(chosen)


def _uv_settings() -> dict[str, Any]:
    """Only to learn what uv will not need from pip. A file that uv cannot read, it reports itself."""
    files = [folder / "uv.toml" for folder in (Path("/etc/uv"), *_system_folders("uv"), _user_folder("uv"))]
    nearby = (folder / name for folder in (Path.cwd(), *Path.cwd().parents) for name in ("uv.toml", "pyproject.toml"))
    files += islice(filter(_uv_table, nearby), 1)
    if chosen := os.environ.get("UV_CONFIG_FILE"):
        files = [Path(chosen)]
    elif os.environ.get("UV_NO_CONFIG", "").lower() in _TRUE:
        files = []
    settings: dict[str, Any] = {}
    for table in map(_uv_table, files):
        settings |= table | table.get("pip", {}) | {"index": [*table.get("index", ()), *settings.get("index", ())]}
    return settings | {name: value for name, value in _variables("UV_").items() if name != "index"}


def _uv_table(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, LookupError):
        document = msgspec.toml.decode(path.read_bytes())
        return dict(document["tool"]["uv"] if path.name == "pyproject.toml" else document)
    return {}


def _variables(prefix: str) -> dict[str, str]:
    return {
        name.removeprefix(prefix).lower().replace("_", "-"): value
        for name, value in os.environ.items()
        if name.startswith(prefix) and value
    }


def _system_folders(program: str) -> list[Path]:
    return list(map(Path, platformdirs.site_config_dir(program, appauthor=False, multipath=True).split(os.pathsep)))


def _user_folder(program: str) -> Path:
    """Also on macOS, both programs look in ~/.config."""
    return (platformdirs.PlatformDirs if os.name == "nt" else Unix)(program, False, roaming=True).user_config_path
