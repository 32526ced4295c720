"""A GPU worker sees one of its job's GPUs, and measures while other GPU workers do."""

import os
from collections.abc import Sequence

from pytest_llmperf.machine import nvml
from pytest_llmperf.records.errors import LlmperfError

_OWN_GPU = "_LLMPERF_OWN_GPU"
_JOB_GPUS = "_LLMPERF_JOB_GPUS"


class NeedsWholeMachineError(LlmperfError):
    """Ends a test in a worker that shares the machine. Nobody sees it, since the test then runs again alone."""


def variables(own: nvml.Gpu, gpus: Sequence[nvml.Gpu]) -> dict[str, str]:
    """The variables that make a process a GPU worker. A UUID means the same to CUDA and NVML, and an index may not."""
    return {"CUDA_VISIBLE_DEVICES": own.uuid, _OWN_GPU: own.uuid, _JOB_GPUS: ",".join(gpu.uuid for gpu in gpus)}


def job_gpus() -> list[nvml.Gpu]:
    """The GPUs of the whole job, which this process would see if it were not a GPU worker."""
    return nvml.visible_gpus(os.environ.get(_JOB_GPUS))


def require(on_one_gpu: bool) -> None:
    """Stops a GPU worker before work that is not known to keep to its GPU. Elsewhere it does nothing."""
    own = os.environ.get(_OWN_GPU)
    # A conftest.py may choose the GPUs itself, and all of them would then work on the same one.
    if own and not (on_one_gpu and own == os.environ.get("CUDA_VISIBLE_DEVICES")):
        raise NeedsWholeMachineError("This measurement needs the whole machine.")
