"""Following torch into other threads. Its profiler and its modes see only the thread that they were started in."""

import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.modules import module as hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten


@contextmanager
def around_modules(before: Callable[[Any], None], after: Callable[[Any], None] | None = None) -> Iterator[None]:
    """Calls `before` and `after` with each module that runs, in the thread that runs it."""

    def hook(function: Callable[[Any], None]) -> Any:
        # A compiled module would compile the hook in, and warns that it is there.
        can_compile = "_dynamo" in vars(torch) and hasattr(torch, "compiler")
        return (torch.compiler.disable if can_compile else lambda each: each)(lambda module, *_: function(module))

    with warnings.catch_warnings(), ExitStack() as stack:
        warnings.filterwarnings("ignore", message=".*global hooks on modules")
        stack.enter_context(hooks.register_module_forward_pre_hook(hook(before)))
        if after:
            stack.enter_context(hooks.register_module_forward_hook(hook(after), always_call=True))
        yield


def added_on_cpu(generate: Callable[[], object]) -> int:
    """The most bytes that were alive at once, of the tensors that operators returned within modules."""
    ledger, here = _Ledger(), threading.local()

    def enter(_: Any) -> None:
        here.depth = getattr(here, "depth", 0) + 1
        if here.depth == 1:
            here.mode = _Watching(ledger).__enter__()

    def leave(_: Any) -> None:
        if getattr(here, "depth", 0) == 1:
            here.mode.__exit__(None, None, None)
        here.depth = max(getattr(here, "depth", 0) - 1, 0)

    with around_modules(enter, leave):
        generate()
    return ledger.most


class _Ledger:
    def __init__(self) -> None:
        self.most = self._now = 0
        self._lock = threading.RLock()

    def add(self, size: int) -> None:
        with self._lock:
            self._now += size
            self.most = max(self.most, self._now)


class _Watching(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, ledger: _Ledger) -> None:
        super().__init__()
        self._ledger = ledger

    def __torch_dispatch__(self, operator: Any, _types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = operator(*arguments, **keywords or {})
        given = _storages((arguments, keywords))
        for address, storage in _storages(result).items():
            if address not in given:
                self._ledger.add(storage.nbytes())
                weakref.finalize(storage, self._ledger.add, -storage.nbytes()).atexit = False
        return result


def _storages(values: object) -> dict[int, Any]:
    plain = (each for each in tree_flatten(values)[0] if type(each) in (torch.Tensor, torch.nn.Parameter))
    storages = (each.untyped_storage() for each in plain if each.layout == torch.strided and not each.is_meta)
    return {storage.data_ptr(): storage for storage in storages}
