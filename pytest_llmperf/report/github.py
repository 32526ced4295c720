"""Under GitHub Actions: the job summary and annotations. Neither needs a token."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_llmperf.records.measurement import Key, label
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.report import markdown, wording
from pytest_llmperf.report.explanation import explain
from pytest_llmperf.report.lines import printable
from pytest_llmperf.report.workflow_commands import command

# For one step. The runner drops a larger summary whole, and annotations beyond the count without a word.
_SUMMARY_BYTES = 2**20
_ANNOTATIONS_OF_A_LEVEL = 10
_MESSAGE_LENGTH = 4096
# The most that the Checks API, which annotations end up in, takes.
_TITLE_LENGTH = 255
_LEVELS = {"improved": "notice", "new": "warning", "inconclusive": "warning"}


@dataclass(frozen=True)
class PytestResult:
    """What pytest knows of a test, and its outcomes do not."""

    path: Path
    line: int | None
    failed: bool = False
    failure: str | None = None
    """Why the test failed, if a verdict was not the cause."""


def publish(
    outcomes: Sequence[Outcome],
    *,
    tests: Mapping[str, PytestResult] | None = None,
    describe: markdown.Describe = explain,
    recorded: Collection[Key] = (),
    root: Path = Path(),
    write_line: Callable[[str], object] = print,
) -> None:
    """Add to the job summary and annotate. Anywhere but under GitHub Actions, this does nothing.

    What was `recorded` as a baseline needs nobody's attention, and gets no annotation. `root` is pytest's.
    """
    if os.environ.get("GITHUB_ACTIONS") != "true":
        return
    tests = tests or {}
    failures = {test_id: test.failure for test_id, test in tests.items() if test.failure}
    by_level: dict[str, list[str]] = {}
    unsettled = wording.urgent_first(each for each in outcomes if not each.is_quiet and each.key not in recorded)
    for level, title, message, test in _annotations(unsettled, tests, describe, root):
        title, message = _cut(printable(title), _TITLE_LENGTH), _cut(message, _MESSAGE_LENGTH)
        by_level.setdefault(level, []).append(command(level, message, **_place(test), title=title))
    for level, lines in by_level.items():
        if len(lines) > _ANNOTATIONS_OF_A_LEVEL:
            kept = _ANNOTATIONS_OF_A_LEVEL - 1
            lines[kept:] = [command(level, f"{len(lines) - kept:,} more are in the job summary.", title="llmperf")]
        for line in lines:
            write_line(line)
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with Path(summary).open("ab") as file:
                room = _SUMMARY_BYTES - file.tell() - 1
                text = markdown.render(outcomes, describe=describe, failures=failures, most_bytes=room)
                file.write(f"\n{text}".encode() if text else b"")
        except OSError as error:
            write_line(command("warning", f"The job summary cannot be written ({error.strerror}).", title="llmperf"))


def _annotations(
    outcomes: Sequence[Outcome], tests: Mapping[str, PytestResult], describe: markdown.Describe, root: Path
) -> Iterator[tuple[str, str, str, PytestResult | None]]:
    for outcome in outcomes:
        level, test = _LEVELS.get(outcome.verdict, "error"), tests.get(outcome.id)
        # Flags make a failure of `new` or `inconclusive`, and xfail lets a regression pass.
        if test and level != "notice" and not test.failure:
            level = "error" if test.failed else "warning"
        if function := outcome.code and outcome.code.function:
            test = PytestResult(root / function.file, function.line)
        yield level, f"llmperf {outcome.verdict}: {label(outcome.key)}", describe(outcome), test
    for test_id, test in tests.items():
        if test.failure:
            message = "\n".join(map(printable, test.failure.splitlines()))
            yield "error", f"llmperf failed: {test_id}", message, test


def _place(test: PytestResult | None) -> dict[str, object]:
    workspace = Path(os.environ.get("GITHUB_WORKSPACE", "")).resolve()
    if test is None or not (path := test.path.resolve()).is_relative_to(workspace):
        return {}
    return {"file": path.relative_to(workspace).as_posix(), "line": test.line}


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."
