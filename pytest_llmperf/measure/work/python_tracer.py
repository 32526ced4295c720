"""Python calls and their time, charged to the function that a person would look at.

cProfile cannot do this. It keeps no stacks, so it cannot tell whose `Module.__call__` or `deepcopy` took the time,
and a new wrapper would seem to cost all that it wraps.
"""

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile
from time import perf_counter_ns
from types import FrameType
from typing import Any

# Code whose time belongs to its caller.
_PLUMBING = frozenset({*sys.stdlib_module_names, "torch", "numpy", "triton", "typing_extensions"})
_LONGEST_TIMELINE = 200_000


@dataclass(frozen=True)
class Function:
    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module.rpartition('.')[2]}.{self.name}"


@dataclass(eq=False)
class Site:
    """A place where time passes."""

    stack: tuple[Function, ...]
    """Empty within our own code. A recursion goes back to where it began."""
    owner: Function | None
    """The innermost function of the stack."""
    inside: str
    """The plumbing that is running on the owner's behalf, if any."""
    calls: list[int] = field(default_factory=lambda: [0, 0])
    elapsed_ns: list[int] = field(default_factory=lambda: [0, 0])
    next: dict[object, "Site"] = field(default_factory=dict)


class Tracer:
    """Follows the calling thread and the threads that start meanwhile. Set `phase` to 1 at the first token."""

    def __init__(self, *, keep_timeline: bool = False) -> None:
        self.phase = 0
        self.threads = 0
        self.sites: dict[tuple[tuple[Function, ...], str], Site] = {}
        self.timeline: list[tuple[int, Function | None]] = []
        """When the calling thread's time passed to another owner."""
        self._keep_timeline = keep_timeline
        self._running = False

    @staticmethod
    def is_free() -> bool:
        """Python has room for only one profile hook in a thread."""
        return sys.getprofile() is None

    def start(self) -> None:
        self._running = True
        threading.setprofile(lambda *_: sys.setprofile(self._hook(keep_timeline=False)))
        sys.setprofile(self._hook(self._keep_timeline))

    def join(self) -> None:
        """Starts tracing a thread that was running before `start()`, such as one of a pool."""
        if self._running and self.is_free():
            sys.setprofile(self._hook(keep_timeline=False))

    def stop(self) -> None:
        """Any thread may call this. Each traced thread drops its hook at its next call."""
        self._running = False
        threading.setprofile(None)

    def _hook(self, keep_timeline: bool) -> Callable[[FrameType, str, Any], None]:
        self.threads += 1
        stack, timeline, since = [Site((), None, "")], self.timeline, perf_counter_ns()

        def hook(frame: FrameType, event: str, argument: Any) -> None:
            nonlocal since
            now, site = perf_counter_ns(), stack[-1]
            if not self._running:
                sys.setprofile(None)
                return
            site.elapsed_ns[self.phase] += now - since
            if event == "call" or event == "c_call":
                key = frame.f_code if event == "call" else _native_name(argument)
                entered = site.next.get(key) or site.next.setdefault(key, self._site(site, frame, key))
                entered.calls[self.phase] += 1
                stack.append(entered)
            elif len(stack) > 1:
                stack.pop()
            if keep_timeline and stack[-1].owner is not site.owner and len(timeline) < _LONGEST_TIMELINE:
                timeline.append((now, stack[-1].owner))
            # Read again, so that the hook's own time is charged to nobody.
            since = perf_counter_ns()

        return hook

    def _site(self, parent: Site, frame: FrameType, key: object) -> Site:
        module = str(frame.f_globals.get("__name__", ""))
        package = module.partition(".")[0]
        if isinstance(key, str):
            stack, inside = parent.stack, key
        elif package in _PLUMBING or not module:
            stack, inside = parent.stack, module
        elif package == "pytest_llmperf":
            stack, inside = (), ""
        else:
            name = getattr(frame.f_code, "co_qualname", frame.f_code.co_name).replace(".<locals>", "")
            # A comprehension is part of its function, as it is from Python 3.12 on.
            owner = Function(module, name.partition(".<")[0])
            stack, inside = (*takewhile(owner.__ne__, parent.stack), owner), ""
        return self.sites.setdefault((stack, inside), Site(stack, stack[-1] if stack else None, inside))


def _native_name(function: Any) -> str:
    module, name = getattr(function, "__module__", None), getattr(function, "__qualname__", "a native function")
    return name if module in (None, "builtins") else f"{module}.{function.__name__}"
