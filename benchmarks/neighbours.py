"""Other jobs on the machine, for as long as a `with` block lasts."""

import subprocess
import sys
from contextlib import ExitStack, contextmanager

IN_BURSTS = """
import random, time
{setup}
print("ready", flush=True)
while True:
    end = time.monotonic() + random.uniform(0.3, 3)
    while time.monotonic() < end:
        {work}
    time.sleep({rests} * random.uniform(0.3, 3))
"""


def busy_loops(count, *, come_and_go=True):
    return _running(IN_BURSTS.format(setup="", work="pass", rests=int(come_and_go)), count)


def bursts_on_the_gpu():
    setup = "import torch; matrix = torch.ones(4096, 4096, device='cuda', dtype=torch.half)"
    return _running(IN_BURSTS.format(setup=setup, work="(matrix @ matrix).sum().item()", rests=1), 1)


def gpu_memory_taken(*, free_gib):
    size = f"torch.cuda.mem_get_info()[0] - {free_gib} * 2**30"
    setup = f"import torch; held = torch.empty({size}, device='cuda', dtype=torch.uint8)"
    return _running(IN_BURSTS.format(setup=setup, work="time.sleep(1)", rests=1), 1)


@contextmanager
def _running(code, count):
    with ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE))
            stack.callback(process.kill)
            if not process.stdout.readline():
                sys.exit("The other job did not start. Its error is above.")
        yield
