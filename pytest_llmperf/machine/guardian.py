"""Ends a server once its stdin says so, or closes. It is a process of its own, so that it outlives `kill -9` of ours.

Run as a script. The first line is the server's id, which is also that of its process group.
"""

import os
import signal
import sys
import time
from contextlib import suppress

# To write its state and free the GPU. `docker run` also needs it to stop its container.
_GRACE_S = 10


def _is_running(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except OSError:
        return False
    return True


if __name__ == "__main__":
    group = int(sys.stdin.readline() or 0)
    sys.stdin.readline()
    with suppress(OSError):
        if group:
            os.killpg(group, signal.SIGTERM)
            end_s = time.monotonic() + _GRACE_S
            while _is_running(group) and time.monotonic() < end_s:
                time.sleep(0.02)
            os.killpg(group, signal.SIGKILL)
