"""Seeing jobs through in children. One that dies fails the test that it was in, and the rest go on in a new one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from pytest_llmperf.runner.children import crashes
from pytest_llmperf.runner.children.messages import NEXT_TEST, Finished, Job, Lost, Message, Output, Progress, Started
from pytest_llmperf.runner.children.process import Children, Ended, Interpreter

Event = Progress | Output | Finished | Lost
_KEPT_OUTPUT = 200_000


@dataclass(frozen=True)
class Shift:
    job: Job
    variables: Mapping[str, str] = field(default_factory=dict)
    prefix: str = ""
    """For its lines of progress."""
    early: Interpreter | None = None
    """A child that was started ahead of time."""


def work(shifts: Sequence[Shift]) -> Iterator[Event]:
    """All at the same time. Each test ends in one `Finished` or `Lost`."""
    with Children() as children:
        attempts: dict[Interpreter, _Attempt] = {}

        def begin(shift: Shift) -> None:
            invocation = shift.job.invocation
            child = shift.early or Interpreter(invocation.directory, invocation.sys_path, shift.variables)
            attempts[child] = _Attempt(shift)
            children.assign(child, shift.job)

        for shift in shifts:
            begin(shift)
        for child, message in children:
            yield from attempts[child].hear(message)
            if isinstance(message, Ended) and (rest := attempts.pop(child).rest()):
                begin(rest)


class _Attempt:
    """How far one child has come with a shift."""

    def __init__(self, shift: Shift) -> None:
        self._shift = shift
        self._waiting = dict(shift.job.tests)
        self._running: Started | None = None
        self._output = ""

    def hear(self, message: Message | Ended) -> Iterator[Event]:
        if isinstance(message, Started):
            self._running = message
        elif isinstance(message, Finished | Lost):
            self._running = None
            del self._waiting[message.id]
            yield message
        elif isinstance(message, Output):
            self._output = (self._output + message.text).rpartition(NEXT_TEST)[2][-_KEPT_OUTPUT:]
            yield Output(message.text.replace(NEXT_TEST, ""))
        elif isinstance(message, Progress):
            yield Progress(self._shift.prefix + message.text)
        elif isinstance(message, Ended):
            yield from self._losses(crashes.explain(message.exit_code, self._output))

    def rest(self) -> Shift | None:
        shift = self._shift
        return Shift(replace(shift.job, tests=self._waiting), shift.variables, shift.prefix) if self._waiting else None

    def _losses(self, cause: str) -> Iterator[Lost]:
        if self._running:
            del self._waiting[self._running.id]
            yield Lost(self._running.id, cause, self._running.location)
        # It never reached a test, and neither would another. But an early child leaves if it started too early.
        elif len(self._waiting) == len(self._shift.job.tests) and not self._shift.early:
            yield from (Lost(test_id, cause) for test_id in self._waiting)
            self._waiting = {}
