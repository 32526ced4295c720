"""A baseline file: the summary first, then what was measured and where, then the raw waits."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec.structs import asdict, replace

from pytest_llmperf.machine.text_files import BadFileError, conflict_line, read_text
from pytest_llmperf.records.answers import for_a_baseline
from pytest_llmperf.records.measurement import Measurement, Processes
from pytest_llmperf.records.metrics import METRICS, summarize
from pytest_llmperf.records.privacy import concealed
from pytest_llmperf.store import documents

ADVICE = "Restore it from git, or delete it and record it again with `pytest --llmperf-update`."


class Baseline(Measurement, frozen=True, kw_only=True):
    processes: Annotated[Processes, msgspec.Meta(min_length=1)]
    accepted: str | None = None
    """The reason given to `llmperf accept`."""
    carried: dict[str, Annotated[float, msgspec.Meta(ge=1, le=1e6)]] = {}
    """By metric, the ratio of its cost to that of the last baseline that a person chose."""

    @classmethod
    def of(cls, measurement: Measurement, **more: Any) -> "Baseline":
        """Drops what only explains that one run, such as its trace."""
        work = measurement.work and replace(measurement.work, details={})
        answers, declared = measurement.answers and for_a_baseline(measurement.answers), concealed(measurement.declared)
        return cls(**asdict(replace(measurement, declared=declared, answers=answers, work=work, trace=None)), **more)


def read(path: Path) -> Baseline:
    if line := conflict_line(text := read_text(path)):
        raise BadFileError(path, line, "merge-conflict markers. `pytest --llmperf-update` resolves them.")
    return documents.parse(path, text, Baseline, ADVICE)


def render(baseline: Baseline) -> str:
    """The summary is for the reviewer. It is never read back: every figure is derived from the waits."""
    fields = msgspec.to_builtins(baseline, order="deterministic")
    summary = {
        metric: value if METRICS[metric].unit == "bytes" else float(f"{value:.4g}")
        for metric, value in summarize(baseline).items()
        if value is not None
    }
    head = {name: fields.pop(name) for name in ("id", "name", "accepted") if name in fields}
    processes = fields.pop("processes")
    return documents.render({**head, "summary": summary, **dict(sorted(fields.items())), "processes": processes})
