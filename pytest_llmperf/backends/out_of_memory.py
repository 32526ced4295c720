"""Telling a lack of memory from other errors, on any engine."""

import re

from pytest_llmperf.records.errors import LlmperfError

# Only torch's GPU allocator has an error class. The last pattern is transformers' refusal to offload quantized layers.
_WORDS = re.compile(
    r"out of memory|can't allocate memory|_STATUS_ALLOC_FAILED|dispatched on the CPU or the disk", re.IGNORECASE
)


def is_out_of_memory(error: BaseException) -> bool:
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while isinstance(cause, Exception) and not isinstance(cause, LlmperfError) and cause not in seen:
        if isinstance(cause, MemoryError) or _WORDS.search(str(cause)):
            return True
        seen.append(cause)
        cause = cause.__cause__
    return False
