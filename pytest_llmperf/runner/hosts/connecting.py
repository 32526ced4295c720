"""From the specs of xdist's `--tx` to hosts that are ready to measure."""

from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import execnet

from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.scrubbing import scrub
from pytest_llmperf.records.units import some
from pytest_llmperf.runner.hosts import boot
from pytest_llmperf.runner.hosts.host import HostLostError
from pytest_llmperf.runner.hosts.project import OtherFilesError, RemoteProject
from pytest_llmperf.runner.hosts.remote import RemoteHost
from pytest_llmperf.runner.settings import Settings
from pytest_llmperf.runner.workers import Say

# A host that loses its power closes no connection. ssh takes the first value that it gets, so those of a spec win.
_SSH_OPTIONS = "-oServerAliveInterval=15 -oConnectTimeout=30"
_EXIT_S = 5
_NO_ANSWER = (
    "No Python answered. Check that `ssh HOST python -V` prints one line and asks for nothing, "
    "and name another Python with //python=PATH. If the host is down, leave its --tx out."
)


@contextmanager
def connected(settings: Settings, start: Path, say: Say) -> Iterator[dict[RemoteHost, int]]:
    """Each host, with the number of times that it was named. Leaving the block stops all that runs on them."""
    assert settings.hosts
    ini_file = Path(settings.hosts.ini_file) if settings.hosts.ini_file else None
    project = RemoteProject.at(start, Path(settings.root), ini_file, Path(settings.baselines))
    group, counts, hosts = execnet.Group(), _counted(settings.hosts.specs), dict[str, RemoteHost]()

    def connect(text: str) -> None:
        spec = _parsed(text)
        # execnet would make a folder that is missing.
        name, folder, spec.chdir = _name(spec), spec.chdir or str(project.start), None
        spec.execmodel = "main_thread_only"  # The agent handles signals.
        with _naming(name):
            channel = _gateway(group, spec).remote_exec(boot)
            channel.send((folder, boot.release()))
            if problem := channel.receive():
                raise InputError(problem)
            hosts[text] = RemoteHost(name, channel, project, say)
            differing = hosts[text].differing()
        if differing:
            raise OtherFilesError(f"{name}: {hosts[text].folder} differs from this checkout in {some(differing)}.")

    try:
        for proxy in map(_parsed, settings.hosts.proxies):
            with _naming(_name(proxy)):
                _gateway(group, proxy)
        with ThreadPoolExecutor(len(counts)) as pool:
            list(pool.map(connect, counts))
        yield {hosts[text]: count for text, count in counts.items()}
    finally:
        for step in (RemoteHost.hang_up, RemoteHost.close):
            for host in hosts.values():
                step(host)
        group.terminate(_EXIT_S)


def _counted(specs: Sequence[str]) -> Counter[str]:
    counts = Counter[str]()
    for text in specs:
        times, star, rest = text.partition("*")
        counts.update({rest: max(int(times), 1)} if star and times.isdecimal() else [text])
    return counts


def _parsed(text: str) -> execnet.XSpec:
    try:
        spec = execnet.XSpec(text)
    except (AttributeError, IndexError, ValueError):
        spec = execnet.XSpec("none")
    values = spec.ssh, spec.vagrant_ssh, spec.socket, spec.chdir, spec.python, spec.id, *spec.env.values()
    if not (spec.popen or any(values[:3])) or any(each is True for each in values):
        raise InputError("A --tx names no host, or is misspelt. Write --tx ssh=HOST//chdir=FOLDER//python=PATH.")
    return spec


def _name(spec: execnet.XSpec) -> str:
    """The host's name alone, since a spec's options and variables may be secret."""
    return spec.id or (spec.ssh or spec.vagrant_ssh or spec.socket or "popen").split()[-1]


def _gateway(group: execnet.Group, spec: execnet.XSpec) -> execnet.Gateway:
    spec.ssh = spec.ssh and f"{spec.ssh} {_SSH_OPTIONS}"
    return group.makegateway(spec)


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    except execnet.RemoteError as error:
        why = scrub(str(error)).strip().splitlines()[-1]
        raise InputError(f"{name}: pytest-llmperf does not start ({why}). Install it there again.") from None
    except KeyError as error:
        raise InputError(f"{name}: No --px has the id {error}. Check //via=.") from None
    # execnet asserts that the first byte from a host is its own.
    except (execnet.HostNotFound, HostLostError, OSError, EOFError, AssertionError):
        raise InputError(f"{name}: {_NO_ANSWER}") from None
