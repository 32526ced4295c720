"""The result files of other benchmarks. docs/other-tools.md says how each is converted."""

import re
from pathlib import Path

from pytest_llmperf.machine.text_files import BadFileError
from pytest_llmperf.store.other_tools import aiperf, guidellm, llama_bench, unread, vllm
from pytest_llmperf.store.other_tools.results import ImportedResult

# By keys and not by parsing, so that a file that was cut off is still known as its tool's.
_READERS = (
    (("aiperf_version",), aiperf.of_summary),
    (("benchmark_phase", "request_start_ns"), aiperf.of_requests),
    (("guidellm_version",), guidellm.read),
    (("benchmarks", "request_totals"), guidellm.read),
    (("model_id", "num_prompts"), vllm.read),
    (("build_commit", "model_type"), llama_bench.of_json),
)


class UnreadFileError(BadFileError):
    """A sound file, of a kind that we know and do not read."""


def read(path: Path, text: str) -> list[ImportedResult] | None:
    """`None` if no tool that we know wrote it."""

    def has(*keys: str) -> bool:
        return all(re.search(rf'"{key}"\s*:', text) for key in keys)

    if '"token_times_s"' in text or '"waits_us"' in text:
        return None
    if reader := next((reader for keys, reader in _READERS if has(*keys)), None):
        return reader(path, text)
    if results := llama_bench.of_table(path, text):
        return results
    if message := unread.why(text, has):
        raise UnreadFileError(path, None, message)
    return None
