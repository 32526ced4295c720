"""The parts of a trial that a pipeline marks, in any thread or task."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from pytest_llmperf.backends.pytorch import devices
from pytest_llmperf.machine import probe
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.limits import MAX_STAGES

__tracebackhide__ = True


class Stages:
    """Between trials, marking a stage does nothing."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._spans: defaultdict[str, list[list[float]]] | None = None

    def begin(self) -> None:
        self._spans = defaultdict(list)

    def end(self) -> dict[str, int]:
        """Microseconds by name. A streamer's thread may still be in its stage at the last token, and ends here."""
        now = probe.now()
        with self._lock:
            spans, self._spans = dict(self._spans or {}), None
        return {name: round(1e6 * sum([*span, now][1] - span[0] for span in each)) for name, each in spans.items()}

    @contextmanager
    def mark(self, name: str) -> Iterator[None]:
        if not isinstance(name, str) or not name:
            raise InputError(f'A stage needs a name, as in llmperf.stage("retrieve"), not {name!r:.60}.')
        span = [self._now()]
        with self._lock:
            if self._spans is not None:
                self._spans[name].append(span)
                if len(self._spans) > MAX_STAGES:
                    raise InputError(
                        f"A pipeline may mark {MAX_STAGES} stages at most. Use one name for all repeats of a stage."
                    )
        try:
            yield
        finally:
            span.append(self._now())

    def _now(self) -> float:
        """Work that is queued on the GPU belongs to the stage that queued it."""
        if self._spans is not None and (wait := devices.stream_waiter()):
            wait()
        return probe.now()
