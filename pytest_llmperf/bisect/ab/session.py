"""One command's means to turn SPECs into sides, and to run them."""

import os
import sys
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from statistics import median

from pytest_llmperf.bisect.ab import protocol
from pytest_llmperf.bisect.ab.alternating import Comparison, Rules, take_turns
from pytest_llmperf.bisect.ab.protocol import Request
from pytest_llmperf.bisect.ab.sides import Sample, Sampler, Side
from pytest_llmperf.environments import checkouts, requirement_files
from pytest_llmperf.environments.builder import Environments, name_of
from pytest_llmperf.environments.checkouts import Checkout
from pytest_llmperf.environments.distributions import OURS, Interpreter
from pytest_llmperf.environments.indexes import Indexes
from pytest_llmperf.environments.requirement_files import Listed
from pytest_llmperf.environments.specs import Spec
from pytest_llmperf.environments.workspace import Workspace
from pytest_llmperf.records.measurement import Packages


class Session:
    def __init__(
        self,
        workspace: Workspace,
        indexes: Indexes,
        rules: Rules,
        pytest_args: Sequence[str],
        progress: Callable[[str], None],
    ) -> None:
        self.workspace = workspace
        self.rules = rules
        self.pytest_args = pytest_args
        self.progress = progress
        self._indexes = indexes
        self._times_s: list[float] = []

    @cached_property
    def environments(self) -> Environments:
        """Those of the interpreter that runs this command."""
        return Environments(Interpreter.at(sys.executable), self.workspace, self._indexes, self.progress)

    def sides(self, old: Spec, new: Spec) -> tuple[Side, Side]:
        return self.side(old, new), self.side(new, old)

    def side(self, spec: Spec, other: Spec) -> Side:
        if spec.prefix:
            # The command finds our pytest, unless it brings its own.
            return Side([*spec.prefix, "pytest"], {"PATH": _path_from(Path(sys.executable))})
        checkout = checkouts.export(spec.ref, self.workspace) if spec.ref else None
        if checkout and not spec.files:
            spec, other = self.with_locks(spec, checkout, other, checkouts.working_tree())
        environments, missing = self.environments, None
        if spec.python:
            interpreter = Interpreter.at(spec.python)
            if not _can_measure(interpreter):
                interpreter, missing = self.environments.lend_to(interpreter)
            environments = Environments(interpreter, self.workspace, self._indexes, self.progress)
        if not (spec.requirements or spec.files or missing is not None):
            return self.side_with(None, checkout, environments)
        wanted = Spec(requirements=[*(missing or ()), *spec.requirements], files=spec.files)
        return self.side_with(self.packages(wanted, other, environments), checkout, environments)

    def side_with(
        self, packages: Packages | None, checkout: Checkout | None = None, environments: Environments | None = None
    ) -> Side:
        """`None` is the interpreter's own packages, in its own environment."""
        environments = environments or self.environments
        interpreter = environments.interpreter
        python = Path(interpreter.executable) if packages is None else environments.python_with(packages)
        inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        paths = list(filter(None, inherited)) if packages is None else interpreter.python_path
        environment = {
            "PYTHONPATH": os.pathsep.join([*(checkout.import_paths(interpreter) if checkout else ()), *paths]),
            "PATH": _path_from(python),
        }
        return Side([str(python), "-m", "pytest"], environment, checkout)

    def packages(self, spec: Spec, other: Spec, environments: Environments | None = None) -> Packages:
        """Where both sides have files, a package that only the other's names is absent from this one."""
        listed = _joined(spec.files)
        absent = _names(_joined(other.files)) - _names(listed) if spec.files else set()
        return (environments or self.environments).asked_for(spec.requirements, listed, absent)

    def with_locks(self, spec: Spec, checkout: Checkout, other: Spec, against: Checkout) -> tuple[Spec, Spec]:
        """A commit brings the pins in which its lock file differs, or a bump would be compared with itself."""
        path, theirs = checkout.lock_file(), against.lock_file()
        if not (path and theirs and (pins := requirement_files.differing(path, theirs, self._indexes))):
            return spec, other
        self.progress(f"{path.name} differs between the commits, so the pins that differ are applied")
        return Spec(spec.words, spec.requirements, [pins[0]], spec.python), Spec(files=[pins[1]])

    def sample(self, side: Side, request: Request) -> Sample:
        start_s = time.monotonic()
        sample = side.sample(request, self.pytest_args, self.workspace)
        if sample.measurements:
            self._times_s.append(time.monotonic() - start_s)
        return sample

    @property
    def process_s(self) -> float | None:
        """How long the recent processes took."""
        return median(self._times_s[-5:]) if self._times_s else None

    def left(self, steps: int) -> str:
        """Such as "3 steps and 1 min 5 s left". A step is one process."""
        minutes, seconds = divmod(max(1, round(steps * (self.process_s or 0))), 60)
        took = f" and {f'{minutes} min ' if minutes else ''}{seconds} s" if self.process_s else ""
        return f"{steps} step{'s' * (steps > 1)}{took} left"

    def compare(self, old: Side, new: Side, names: tuple[str, str]) -> Comparison:
        taken: list[Sample] = []

        def sampler(side: Side, name: str) -> Sampler:
            def sample(request: Request) -> Sample:
                steps = 2 * self.rules.most_processes(taken) - len(taken)
                self.progress(f"process {len(taken) // 2 + 1} of the {name} side (at most {self.left(steps)})")
                taken.append(self.sample(side, request))
                return taken[-1]

            return sample

        return take_turns(sampler(old, names[0]), sampler(new, names[1]), self.rules)


def _path_from(python: Path) -> str:
    return os.pathsep.join([str(python.parent), os.environ.get("PATH", os.defpath)])


def _can_measure(interpreter: Interpreter) -> bool:
    ours = interpreter.distributions.get(OURS)
    module = f"{protocol.PLUGIN.replace('.', '/')}.py"
    return ours is not None and any((place / module).exists() for place in (ours.site, *interpreter.other_paths))


def _joined(files: Sequence[Listed]) -> Listed:
    return Listed(
        [each for file in files for each in file.requirements], [each for file in files for each in file.constraints]
    )


def _names(listed: Listed) -> set[str]:
    return set(map(name_of, [*listed.requirements, *listed.constraints]))
