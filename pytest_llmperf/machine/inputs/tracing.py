"""What a worker tells its parent after each test, for the test's footprint."""

import os
from collections.abc import Iterable
from pathlib import Path

from pytest_llmperf.machine import source
from pytest_llmperf.machine.inputs import connections, functions, places, record
from pytest_llmperf.machine.inputs.watching import Watch
from pytest_llmperf.records.footprint import Trace


class Tracing:
    def __init__(self, watch: Watch, baselines: Path) -> None:
        self._watch, self._baselines = watch, baselines
        self._told: set[str] = set()

    def of_test(self, test_id: str, names: Iterable[str], began: connections.Moment) -> Trace:
        watch = self._watch
        so_far, started = record.of(watch, self._baselines), watch.functions.take()
        missing = (each for each in watch.noted("read") if self._is_an_input(each) and not os.path.lexists(each))
        paths = {*watch.inputs, *started, *set(missing).difference(watch.noted("wrote", "changed"))}
        new, self._told = paths - self._told, self._told | paths
        is_hidden = bool(watch.noted("forked")) or functions.have_been_compiled()
        of_others = (places.source_of(each, None) for each in watch.read_by_children)
        otherwise = {*watch.noted("source"), *of_others, *(path for each in watch.commands("ran") for path in each)}
        is_seen = so_far.whole_tree and not (so_far.unseen_imports or so_far.elsewhere or watch.has_unrecorded_inputs)
        return Trace(
            test_id=test_id,
            names=tuple(sorted(names)),
            files={path: source.first_digest(Path(path)) for path in new},
            started=started,
            whole=tuple(started if is_hidden else started.keys() & map(os.path.abspath, otherwise)),
            listed=tuple(each for each in watch.noted("listed") if self._is_an_input(f"{each}/any")),
            used=so_far.used,
            is_complete=is_seen and not connections.any_since(watch, began),
        )

    def _is_an_input(self, path: str) -> bool:
        return not path.startswith(f"{self._baselines}/") and bool(places.in_project(path, self._watch.root))
