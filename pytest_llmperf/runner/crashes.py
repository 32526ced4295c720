"""Saying why a worker died."""

import re
import signal

from pytest_llmperf.records.scrubbing import scrub

_OUTPUT_LINES = 15
# More than is shown, since a credential such as a private key is known only as a whole.
_SCRUBBED_LINES, _SCRUBBED_WIDTH = 100, 1000
# A message to the parent that the crash cut off. It may be the one that names the secrets.
_OURS = re.compile(r"llmperf-\d+:.*")
_STACK_FRAMES = 8
_STACK_DUMP = re.compile(r"^(Fatal Python error: |Timeout \(\d).*\n", re.MULTILINE)
_NOT_THE_USERS = re.compile(r"[/\\](pytest_llmperf|_pytest|pluggy)[/\\]|\"<(string|frozen)")
_NO_PLUGIN = re.compile(
    r"No module named '?(pytest_llmperf|pytest\b)|pytest'?\"?: (command |executable file )?not found"
)
_INTERNAL_ERROR = 3
_SIGNALS = {
    "SIGSEGV": "a segmentation fault in native code",
    "SIGBUS": "a bus error, as when a mapped file shrinks or /dev/shm is full",
    "SIGABRT": "an abort in native code",
    "SIGILL": "an illegal instruction, as when a library was built for another CPU",
    "SIGKILL": "most likely by the system, because it ran out of memory",
}


def explain(exit_code: int, output: str, *, collected: bool) -> str:
    """`output` is what the worker wrote since the test started."""
    dump = _STACK_DUMP.search(output)
    before, stack = (output[: dump.start()], output[dump.end() :]) if dump else (output, "")
    if dump and dump[0].startswith("Timeout"):
        headline = "A trial timed out where it could not be interrupted. If it needs longer, raise --llmperf-timeout."
    elif exit_code == _INTERNAL_ERROR:
        headline = (
            "A pytest hook raised an error in the measuring process. Hooks run there again, so a hook cannot take a "
            "port or a lock that pytest's main process still holds. Move such code into a fixture."
        )
    elif not collected and _NO_PLUGIN.search(output):
        headline = "This environment needs pytest and this release of pytest-llmperf. Install them there."
    elif not collected and exit_code > 0:
        headline = f"pytest exited with code {exit_code} before any test."
    else:
        headline = f"The measuring process {_ending(exit_code)}. To debug it, run with --llmperf-in-process."
    lines = [headline]
    if frames := _frames(stack):
        lines += ["Stack, with the most recent call first:", *frames]
    recent = _OURS.sub("", before).strip().splitlines()[-_SCRUBBED_LINES:]
    if last := scrub("\n".join(line[:_SCRUBBED_WIDTH] for line in recent)).splitlines()[-_OUTPUT_LINES:]:
        lines += ["Its last output:", *(f"  {line:.500}" for line in last)]
    return "\n".join(lines)


def _ending(exit_code: int) -> str:
    if exit_code >= 0:
        return f"exited with code {exit_code}"
    name = next((each.name for each in signal.Signals if each == -exit_code), f"signal {-exit_code}")
    return f"was killed by {name}" + (f": {_SIGNALS[name]}" if name in _SIGNALS else "")


def _frames(stack: str) -> list[str]:
    """Of the thread that crashed, or else of the main one, which is dumped last."""
    threads = [block for block in stack.split("\n\n") if '  File "' in block]
    chosen = next((block for block in threads if "Current thread" in block), threads[-1] if threads else "")
    frames = [line for line in chosen.splitlines() if line.startswith('  File "') and not _NOT_THE_USERS.search(line)]
    return frames[:_STACK_FRAMES]
