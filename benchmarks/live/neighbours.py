"""Noisy neighbours, for benchmarks of the verdict."""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager

IN_BURSTS = """
import random, time
{setup}
print(flush=True)
while True:
    end = time.monotonic() + random.uniform(0.3, 3)
    while time.monotonic() < end:
        {work}
    time.sleep({rests} * random.uniform(0.3, 3))
"""


def busy_loops(count=None, *, come_and_go=False):
    """By default, as many as there are cores."""
    return running(
        IN_BURSTS.format(setup="", work="pass", rests=int(come_and_go)), count or len(os.sched_getaffinity(0))
    )


def bursts_on_the_gpu():
    setup = "import torch; matrix = torch.ones(4096, 4096, device='cuda', dtype=torch.half)"
    return running(IN_BURSTS.format(setup=setup, work="(matrix @ matrix).sum().item()", rests=1), 1)


@contextmanager
def running(code, count):
    with ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE))
            stack.callback(process.kill)
            process.stdout.readline()
        yield
