"""Obstacles: reasons why an old side cannot rule out a slowdown. These need no baseline, and say what to do."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from pytest_llmperf.judge.interference import cpu_share
from pytest_llmperf.records.measurement import Measurement, Packages, Source
from pytest_llmperf.records.units import some
from pytest_llmperf.runner.sides import Side

# If a test uses a socket and is on the CPU for less than this share of its time, a server does part of its work.
_OWN_WORK = 0.9
SHARED_SERVER = "the work is done in a server that both sides use. Start it in the test, or check on a quiet machine."


def not_rebuilt(programs: Sequence[str]) -> str:
    return (
        f"the old side lacks its own build of {some(programs)}. Add `llmperf_build = COMMAND` to pytest's settings, "
        "with a command that builds the project in place."
    )


def of_a_named_side(
    side: Side, old: Measurement, new: Measurement, packages: Packages, baselines: str
) -> Iterator[str]:
    yield from not_old(side, old, new, packages)
    yield from unchecked_builds(side, old, baselines)
    checkout, server = side.environment.checkout, old.setup and old.setup.server
    calls_out = not server and waits_for_a_service(old) and _has_unread_edits(side, old, baselines)
    if checkout and checkout.commit and (server == "local" or calls_out):
        yield SHARED_SERVER


def not_old(side: Side, old: Measurement, new: Measurement, packages: Packages) -> Iterator[str]:
    """What shows that a side did not run as its description says. `packages` are today's."""
    then, now, checkout = old.source or Source(), new.source or Source(), side.environment.checkout
    for refused in (*then.refused, *now.refused):
        yield f"the old side may not {refused}"
    for name, version in then.elsewhere.items():
        if (
            name in now.used
            and name not in now.elsewhere
            and version == packages.get(name) != side.log.packages.get(name)
        ):
            yield f"a subprocess of the old side loaded the installed {name}. Start it with `sys.executable`."
    if checkout and (lacking := [each for each in checkout.lacking if _is_among(each, then.files)]):
        yield f"Git LFS lacks the old {some(lacking)} here. Run `git lfs fetch origin {checkout.commit[:8]}`."


def waits_for_a_service(run: Measurement) -> bool:
    """Whether a callable's work is partly done by a server that it did not start."""
    return bool(run.source and run.source.connects and cpu_share(run.processes) < _OWN_WORK)


def unchecked_builds(side: Side, old: Measurement, baselines: str, recorded: Source | None = None) -> Iterator[str]:
    """For build products that the old side took from the working tree, and that no baseline has a digest of.

    They count as new if a file that they may be built from was edited.
    """
    then, checkout = old.source or Source(), side.environment.checkout
    known = {*recorded.files, *recorded.outside} if recorded else set()
    modules = (
        {name for name in then.todays for each in checkout.generated if _is_among(each, [name])} if checkout else ()
    )
    built = sorted({*then.programs, *modules} & set(then.todays) - known)
    if built and _has_unread_edits(side, old, baselines):
        yield not_rebuilt(built)


def _has_unread_edits(side: Side, old: Measurement, baselines: str) -> bool:
    """Whether a changed file may reach the old side by another way than its own checkout."""
    if (checkout := side.environment.checkout) is None:
        return False
    edited = (each.relative_to(checkout.root).as_posix() for each in checkout.edited_work(Path(baselines)))
    return not all(_is_among(each, (old.source or Source()).files) for each in edited)


def _is_among(name: str, files: Collection[str]) -> bool:
    """`name` starts at the top of the working tree, and the files at the rootdir."""
    return any(f"/{name}".endswith(f"/{each.replace('../', '')}") for each in files)
