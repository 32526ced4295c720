"""A noisy neighbour, for benchmarks of the verdict."""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager


@contextmanager
def busy_loops():
    """As many as there are cores."""
    with ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            loop = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(loop.kill)
        yield
