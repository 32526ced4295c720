"""Which functions of the project have run. A tracer would slow them down, so the interpreter is asked afterwards."""

import ctypes
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

_MONITORING: Any = getattr(sys, "monitoring", None)
# The ids that Python reserves for no kind of tool.
_FREE_TOOLS = (4, 3)


class Functions:
    def __init__(self, is_of_the_project: Callable[[str], bool]) -> None:
        self.followed: set[str] = set()
        """The files whose functions are told apart."""
        self._is_of_the_project = is_of_the_project
        self._waiting: list[tuple[CodeType, bytes]] = []
        self._started: set[int] = set()
        self._tool = next((each for each in _FREE_TOOLS if _MONITORING and not _MONITORING.get_tool(each)), None)
        if self._tool:
            _MONITORING.use_tool_id(self._tool, "llmperf")
            _MONITORING.register_callback(self._tool, _MONITORING.events.PY_START, self._on_start)
        self._works = self._tells_apart()

    def follow(self, module: CodeType) -> None:
        """Call it just before a module's code runs."""
        if self._works and module.co_name == "<module>" and self._is_of_the_project(module.co_filename):
            self.followed.add(module.co_filename)
            self._wait_for(module)

    def take(self) -> dict[str, list[int]]:
        """By file, the first line of each function that has run for the first time since the last call."""
        found: dict[str, list[int]] = {file: [] for file in self.followed}
        waiting, self._waiting = self._waiting, []
        for code, head in waiting:
            if id(code) in self._started or head != self._head(code):
                self._started.discard(id(code))
                found.setdefault(code.co_filename, []).append(code.co_firstlineno)
            else:
                self._waiting.append((code, head))
        return found

    def _wait_for(self, module: CodeType) -> None:
        for code in _functions_in(module):
            if self._tool:
                _MONITORING.set_local_events(self._tool, code, _MONITORING.events.PY_START)
            self._waiting.append((code, self._head(code)))

    def _on_start(self, code: CodeType, _offset: int) -> object:
        """Python then takes this hook out of that function."""
        self._started.add(id(code))
        return _MONITORING.DISABLE

    def _head(self, code: CodeType) -> bytes:
        """Python 3.10 and 3.11 lack sys.monitoring, but count a function's first calls in its code object's header."""
        size = CodeType.__basicsize__ - object.__basicsize__
        return b"" if _MONITORING else ctypes.string_at(id(code) + object.__basicsize__, size)

    def _tells_apart(self) -> bool:
        if sys.implementation.name != "cpython":
            return False
        self._wait_for(module := compile("def called(): pass\ndef idle(): pass\ncalled()", "", "exec"))
        exec(module, {})
        found, self._waiting = self.take(), []
        return found == {"": [1]}


def have_been_compiled() -> bool:
    """Whether torch.compile or numba may have read the bytecode of functions, and run something else in their place."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return "numba" in sys.modules or any(counters.values())


def _functions_in(code: CodeType) -> Iterator[CodeType]:
    """The functions and methods in `code`. A nested function counts as a part of the function around it."""
    for each in code.co_consts:
        if isinstance(each, CodeType):
            is_function = each.co_flags & inspect.CO_OPTIMIZED and not each.co_name.startswith("<")
            yield from [each] if is_function else _functions_in(each)
