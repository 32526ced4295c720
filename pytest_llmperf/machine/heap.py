"""What this process has freed, and glibc's allocator holds on to. That swings by megabytes from call to call."""

import ctypes
import sys

_FIELDS = ("arena", "ordblks", "smblks", "hblks", "hblkhd", "usmblks", "fsmblks", "uordblks", "fordblks", "keepcost")


class _Mallinfo2(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in _FIELDS)


def free_bytes() -> int:
    """0 without glibc 2.33 or later."""
    if sys.platform != "linux" or not (mallinfo2 := getattr(ctypes.CDLL(None), "mallinfo2", None)):
        return 0
    mallinfo2.restype = _Mallinfo2
    return int(mallinfo2().fordblks)
