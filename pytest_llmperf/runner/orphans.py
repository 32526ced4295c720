"""Baselines whose test is gone. In doubt, a test is taken to exist: another machine or variable may collect it."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from pytest_llmperf.machine import source
from pytest_llmperf.machine.text_files import read_text
from pytest_llmperf.measure import declaration
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.runner.messages import Suite
from pytest_llmperf.store import baseline_file, names
from pytest_llmperf.store.baseline_file import Baseline
from pytest_llmperf.store.baseline_folder import Store

# All that a list of parameters may name, and still be the same wherever it is collected.
_CONSTANT_NAMES = {"pytest", "mark", "param", "range"}
_MOVED = 2


@dataclass
class Orphans:
    root: Path
    store: Store
    suite: Suite | None = None
    """What pytest collected. Without it, only the files tell."""

    def is_gone(self, baseline: Baseline) -> bool:
        function_id = baseline.id.partition("[")[0]
        file, *path = function_id.split("::")
        with suppress(OSError, InputError):
            if not (self.root / file).exists():
                return True
            text = read_text(self.root / file)
            if self.suite and function_id in self.suite.parameters:
                given = _literal_parameters(text, tuple(path))
                return baseline.id not in self._collected and given >= set(self.suite.parameters[function_id])
            is_as_recorded = baseline.source and baseline.source.files.get(file) == source.digest(self.root / file)
            # A class can inherit its tests from another file.
            named = path if self.suite and file in self.suite.complete else path[:1]
            return not (is_as_recorded or all(re.search(rf"(?m)^[^#\n]*\b{re.escape(each)}\b", text) for each in named))
        return False

    def is_ours(self, baseline: Baseline) -> bool:
        """Several projects can keep their baselines in one folder."""
        if baseline.source and baseline.source.root:
            return baseline.source.root == source.way_to(self.root, self.store.folder)
        return self.store.folder.resolve().is_relative_to(self.root.resolve())

    def like(self, run: Measurement) -> list[Baseline]:
        """The orphans that this test may have had under another name, the likeliest first."""
        alike = [
            each
            for each in self._all
            if (each.name, each.kind) == (run.name, run.kind)
            and not declaration.differences(each.declared, run.declared)
            # Another machine's baseline cannot be pruned from here, so it must be more alike to count.
            and kinship(each.id, run.id) >= (int(each.machine != run.machine) if self.is_ours(each) else _MOVED)
        ]
        return sorted(alike, key=lambda each: (-kinship(each.id, run.id), each.machine != run.machine))

    def under_another_root(self, run: Measurement) -> tuple[Path, Path] | None:
        """A rootdir from which the test has a baseline, and that file."""
        file, _, rest = run.id.partition("::")
        for folder in (path := self.root / file).parents:
            name = names.file_name((f"{path.relative_to(folder).as_posix()}::{rest}", run.name))
            pattern = f"{'*' if folder.is_relative_to(self.root) else 'baselines'}/*/{name}"
            with suppress(OSError):
                for found in sorted(folder.glob(pattern)) if folder != self.root else ():
                    return folder, found
        return None

    @cached_property
    def _collected(self) -> set[str]:
        return set(self.suite.collected if self.suite else ())

    @cached_property
    def _all(self) -> list[Baseline]:
        return list(filter(self.is_gone, self._not_collected()))

    def _not_collected(self) -> Iterator[Baseline]:
        live = set(map(names.stem_of_test, self._collected))
        for path in self.store.files():
            with suppress(InputError):  # A damaged file is reported when its own test runs.
                yield from () if path.name.partition(".")[0] in live else [baseline_file.read(path)]


def kinship(old_id: str, new_id: str) -> int:
    """Highest for a test that was moved, 1 for one renamed in its file, and else 0, as for other parameters."""
    if _within_file(old_id) == _within_file(new_id):
        return _MOVED
    is_same_file = old_id.partition("::")[0] == new_id.partition("::")[0]
    return int(is_same_file and old_id.partition("[")[2] == new_id.partition("[")[2])


def _within_file(test_id: str) -> str:
    return test_id.partition("::")[2]


@cache
def _literal_parameters(text: str, path: tuple[str, ...]) -> set[str]:
    """The arguments of a test whose values are spelled out in its decorators, or in those of its classes."""
    found: set[str] = set()
    with suppress(SyntaxError, ValueError, StopIteration, IndexError):
        body = ast.parse(text).body
        for name in path:
            kinds = (each for each in body if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef))
            node = next(each for each in kinds if each.name == name)
            for call in node.decorator_list:
                used = {each.id for each in ast.walk(call) if isinstance(each, ast.Name)}
                if isinstance(call, ast.Call) and "parametrize" in ast.unparse(call.func) and used <= _CONSTANT_NAMES:
                    found.update(re.findall(r"\w+", ast.unparse(call.args[0])))
            body = node.body
    return found
