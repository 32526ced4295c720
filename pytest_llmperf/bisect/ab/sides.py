"""One side of a comparison, and what one fresh process of it measures."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pytest_llmperf.bisect.ab import protocol
from pytest_llmperf.bisect.ab.protocol import Ran, Request, Suite
from pytest_llmperf.environments import programs
from pytest_llmperf.environments.checkouts import Checkout
from pytest_llmperf.environments.indexes import redacted
from pytest_llmperf.environments.workspace import Workspace
from pytest_llmperf.records.measurement import Key, Measurement
from pytest_llmperf.records.samples import Record
from pytest_llmperf.runner.children import crashes
from pytest_llmperf.runner.children.process import COVERAGE_VARIABLES

_NO_PLUGIN = re.compile(
    r"No module named '?(pytest_llmperf|pytest\b)|pytest'?\"?: (command |executable file )?not found"
)


class Sample(Record, frozen=True):
    suite: Suite | None
    """`None` if pytest did not get as far as collecting."""
    tests: tuple[Ran, ...] = ()
    failure: str | None = None
    """Of pytest as a whole."""

    @property
    def measurements(self) -> dict[Key, Measurement]:
        """The valid ones."""
        return {each.key: each for test in self.tests for each, _ in test.measurements if each.processes}

    @property
    def failed(self) -> dict[str, str]:
        """Why, by the id of a test or of a file that cannot be collected."""
        tests = {test.id: test.failure for test in self.tests if test.failure and not test.skipped}
        return {name: redacted(why) for name, why in ((self.suite.errors if self.suite else {}) | tests).items()}

    def why_not(self, test_id: str | None = None) -> str:
        """Why that test, or any, has no measurement."""
        reasons = [test.failure for test in self.tests if test_id in (None, test.id)]
        reasons += [self.failure, *((self.suite.errors | self.suite.skips).values() if self.suite else ())]
        default = "the test is not there, or measures nothing" if test_id else "pytest selects no test that measures"
        return redacted(next(filter(None, reasons), default))


Sampler = Callable[[Request], Sample]


@dataclass(frozen=True)
class Side:
    pytest: Sequence[str]
    """The command that starts it."""
    environment: Mapping[str, str] = field(default_factory=dict)
    """Over the user's."""
    checkout: Checkout | None = None

    def sample(self, request: Request, pytest_args: Sequence[str], workspace: Workspace) -> Sample:
        """A process that dies fails the test that it was in, and the rest go on in a new one."""
        ended = self._run(request, pytest_args, workspace)
        answers = list(protocol.answers(ended.stdout))
        suite = next((answer for answer in answers if isinstance(answer, Suite)), None)
        output = protocol.other_output(ended.stdout) + ended.stderr
        if suite is None:
            return Sample(None, failure=_why_no_suite(ended.exit_code, output))
        ran = {answer.id: answer for answer in answers if isinstance(answer, Ran)}
        tests = list(ran.values())
        if waiting := [test_id for test_id in suite.tests if test_id not in ran]:
            tests.append(Ran(waiting[0], failure=redacted(crashes.explain(ended.exit_code, output))))
        if waiting[1:]:
            tests += self.sample(Request(tuple(waiting[1:]), request.count_work), pytest_args, workspace).tests
        # pytest goes on to run nothing after an argument that names no test.
        failure = _last_lines(output) if ended.exit_code and not (suite.tests or suite.errors or suite.skips) else None
        return Sample(suite, tuple(tests), failure)

    def _run(self, request: Request, pytest_args: Sequence[str], workspace: Workspace) -> programs.Ended:
        environment = {name: value for name, value in os.environ.items() if not name.startswith(COVERAGE_VARIABLES)}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        environment |= {"PYTHONPYCACHEPREFIX": str(workspace.bytecode), **self.environment}
        ours = ["-p", protocol.PLUGIN, protocol.request_flag(request)]
        return programs.run(
            [*self.pytest, *ours, *map(self._argument, pytest_args)],
            environment=environment,
            directory=self.checkout.place_of(Path.cwd()) if self.checkout else None,
        )

    def _argument(self, word: str) -> str:
        """An absolute path would lead back to the working tree."""
        return word.replace(f"{self.checkout.root}/", f"{self.checkout.folder}/") if self.checkout else word


def _why_no_suite(exit_code: int, output: str) -> str:
    if _NO_PLUGIN.search(output):
        return f"it needs pytest and this release of pytest-llmperf. Install them there.\n{_last_lines(output, 1)}"
    return f"pytest exited with code {exit_code} before any test.\n{_last_lines(output)}"


def _last_lines(output: str, count: int = 8) -> str:
    return redacted("\n".join([line[:300] for line in output.splitlines() if line.strip()][-count:]))
