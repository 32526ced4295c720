"""A worker that measures while another job holds the CPU's lock. It must leave that job the CPU."""

import os
from contextlib import suppress

from pytest_llmperf.machine import kernel_files, process_trees
from pytest_llmperf.machine.gpu_worker import NeedsWholeMachineError
from pytest_llmperf.records.samples import Trial

_LOWEST_PRIORITY = 19
# Of a trial's time. Reading a server's stream takes a few hundredths.
_ONLY_WAITS = 0.1


def lower_priority() -> None:
    with suppress(AttributeError, OSError):
        os.nice(_LOWEST_PRIORITY)
        # Linux may share the CPU out by session first, and a worker has one of its own.
        (kernel_files.PROC / "self/autogroup").write_text(str(_LOWEST_PRIORITY))


def only_waited(trial: Trial) -> bool:
    return trial.cpu_us is not None and trial.cpu_us < _ONLY_WAITS * trial.whole_us


def require_waiting(trial: Trial) -> None:
    """A process that the test has started may also work between the trials."""
    if not only_waited(trial) or process_trees.of(os.getpid())[1:]:
        raise NeedsWholeMachineError("This measurement needs the CPU.")
