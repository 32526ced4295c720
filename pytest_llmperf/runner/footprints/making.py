"""From the traces of a side's workers to the footprint of each test."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from pytest_llmperf.machine import source
from pytest_llmperf.machine.inputs import outline, reach
from pytest_llmperf.machine.inputs.outline import Function, Outline
from pytest_llmperf.records.footprint import Footprint, Trace
from pytest_llmperf.runner.footprints.surroundings import Surroundings


class Footprints:
    """Files and packages count for the test that used them, and for every later one."""

    def __init__(self, surroundings: Surroundings) -> None:
        self._surroundings = surroundings
        self._files: set[str] = set()
        self._whole: set[str] = set()
        self._used: set[str] = set()
        self._outlines: dict[str, Outline] = {}
        self._have_run: set[Function] = set()
        self._unexplained: set[Function] = set()
        self._counted: defaultdict[str, set[Function]] = defaultdict(set)
        self._names: dict[str, tuple[str, ...]] = {}
        self._incomplete: set[str] = set()
        self._was_edited = False

    def add(self, traces: Iterable[Trace]) -> None:
        """In the order in which the tests ran."""
        for trace in traces:
            self._was_edited |= any(source.first_digest(Path(path)) != each for path, each in trace.files.items())
            self._files |= {*trace.files, *(f"{each}/" for each in trace.listed)}
            self._whole |= {*trace.whole, *(trace.files.keys() - trace.started.keys())}
            self._used |= set(trace.used)
            self._names[trace.test_id] = trace.names
            self._incomplete |= set() if trace.is_complete else {trace.test_id}
            self._outlines |= {path: found for path in trace.started if (found := outline.of(Path(path)))}
            self._counted[trace.test_id] |= self._of(trace)

    def of(self, test_id: str, *, with_whole_files: bool) -> Footprint | None:
        """`None` where a part of what the test depends on cannot be seen."""
        if test_id not in self._names or test_id in self._incomplete or self._was_edited:
            return None
        counted, place_of = self._counted[test_id], self._surroundings.place_of
        outlines = (
            {} if with_whole_files else {at: each for at, each in self._outlines.items() if at not in self._whole}
        )
        code = {place_of(at): {f.name for f in each.functions if f in counted} for at, each in outlines.items()}
        files = {self._place_of(each) for each in self._files - outlines.keys()}
        return self._surroundings.footprint(code, files, self._used, self._names[test_id])

    def _of(self, trace: Trace) -> set[Function]:
        lines = ((self._outlines.get(path), line) for path, its in trace.started.items() for line in its)
        started = {each for found, line in lines if found for each in found.functions if line in each.lines}
        self._have_run |= started
        counted = set(self._unexplained)
        mentions = reach.mentioned(self._outlines.values(), trace.names, counted)
        reach.grow(mentions, counted, self._have_run)
        if unexplained := started - counted:
            self._unexplained |= unexplained
            return self._of(trace)
        return counted

    def _place_of(self, path: str) -> str:
        if path.endswith("/"):
            return f"{PurePosixPath(self._surroundings.place_of(f'{path}any')).parent}/"
        return self._surroundings.place_of(path)
