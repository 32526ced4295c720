"""`llmperf report [RUN...]`."""

from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from pytest_llmperf.cli.arguments import OUTPUTS
from pytest_llmperf.judge.outcomes import judge
from pytest_llmperf.machine.text_files import shown, write_atomically
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.metrics import resolve_tolerances
from pytest_llmperf.report import comment, exports, markdown, page
from pytest_llmperf.store import documents, input_file, last_runs, shards
from pytest_llmperf.store.run_file import Run


def run(arguments: Namespace) -> int:
    outputs: dict[str, Path] = {name: path for name in OUTPUTS if (path := getattr(arguments, name))}
    _check(outputs, arguments.runs, arguments.baselines)
    files = {path: _read(path) for path in arguments.runs} or {Path(last_runs.FOLDER): _last_run()}
    runs = shards.oldest_first(files.values())
    latest = shards.latest(runs)
    renderers: dict[str, Callable[[], str]] = {
        "html": lambda: page.render(runs, arguments.baselines or _above(latest.baselines or "baselines")),
        "markdown": lambda: markdown.render(latest.tests),
        "comment": lambda: comment.render(latest),
        "csv": lambda: exports.as_csv(runs),
        "github-action-benchmark": lambda: exports.for_benchmark_action(latest.tests),
        "json": lambda: documents.render(msgspec.to_builtins(shards.merge(files))),
    }
    # Nothing is written unless everything can be made.
    for path, text in [(path, renderers[name]()) for name, path in outputs.items()]:
        write_atomically(path, text)
    return 0


def _read(path: Path) -> Run:
    found = input_file.read_run(path)
    if isinstance(found, Run):
        return found
    return Run(tuple(judge(each, None, resolve_tolerances()) for each in found.measurements))


def _check(outputs: Mapping[str, Path], runs: Sequence[Path], baselines: Path | None) -> None:
    if not outputs:
        raise InputError(f"Say what to write, with one or more of {', '.join(f'--{name}=PATH' for name in OUTPUTS)}.")
    if baselines and not baselines.is_dir():
        raise InputError(f"--baselines: {shown(baselines)} is not a folder. Check the path.")
    taken = {path.resolve(): "one of the runs" for path in runs}
    for name, path in outputs.items():
        if (use := taken.setdefault(path.resolve(), f"--{name}")) != f"--{name}":
            raise InputError(f"--{name} would overwrite {shown(path)}, which is also {use}. Choose another path.")
        if taken.get(path.resolve().parent) == "one of the runs":
            raise InputError(f"--{name} would put {shown(path)} among the results. Choose another folder.")


def _last_run() -> Run:
    folder = _above(last_runs.FOLDER)
    if last := folder and next(iter(last_runs.LastRuns(folder.parent)), None):
        return last
    raise InputError(
        f"There is no run in a {last_runs.FOLDER}/ here or above. Run `pytest --llmperf` first, or name a run file."
    )


def _above(name: str) -> Path | None:
    """A run does not know pytest's rootdir, which on another machine is another path."""
    with suppress(OSError):
        return next((path for start in (Path.cwd(), *Path.cwd().parents) if (path := start / name).is_dir()), None)
    return None
