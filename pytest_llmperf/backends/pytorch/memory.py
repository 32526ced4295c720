"""Counting tensors: where the weights lie, and the most that a generation adds."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from operator import methodcaller
from typing import Any

import torch

from pytest_llmperf.backends.pytorch import devices, threads
from pytest_llmperf.records.samples import Memory


def modules_of(model: Any) -> list[Any]:
    """All modules, also those in plain lists, which torch does not see. autoawq 0.1 keeps its fused layers there."""
    found: dict[int, Any] = {}
    waiting = [model]
    while waiting:
        new = [each for each in waiting.pop().modules() if id(each) not in found]
        found |= {id(each): each for each in new}
        lists = (value for each in new for value in vars(each).values() if isinstance(value, list))
        waiting += [each for value in lists if all(isinstance(one, torch.nn.Module) for one in value) for each in value]
    return list(found.values())


def weight_bytes(modules: Iterable[Any]) -> dict[str, int]:
    """The bytes that these modules hold, by place. Tied weights count once."""
    places: Counter[str] = Counter()
    seen, registered_on = set(), set()
    for module in modules:
        for tensor, registered in tensors(module):
            place = _offloaded_to(module) if tensor.is_meta else str(tensor.device)
            registered_on |= {place} if registered else set()
            identity = (place, id(tensor) if tensor.is_meta else tensor.data_ptr())
            if identity not in seen:
                seen.add(identity)
                places[place] += tensor.numel() * tensor.element_size()
    # Moving a model leaves its plain attributes behind, such as transformers 4's spare copy of the rotary table.
    return {place: size for place, size in sorted(places.items()) if size and place in registered_on}


def peak(weights: Mapping[str, int], generate: Callable[[], object], *, in_threads: bool = False) -> Memory | None:
    """Weights plus additions, on the device that does the work. Other models in the process do not count."""
    on_cuda = sum(size for place, size in weights.items() if place.startswith("cuda"))
    if on_cuda:
        return Memory(on_cuda + _added_on_cuda(generate), "tensors on cuda")
    if set(weights) == {"cpu"} and in_threads:
        return Memory(weights["cpu"] + threads.added_on_cpu(generate), "tensors on cpu, in threads")
    if set(weights) == {"cpu"}:
        added = _added_on_cpu(generate)
        return None if added is None else Memory(weights["cpu"] + added, "tensors on cpu")
    return None


def peak_of(modules: Sequence[Any], generate: Callable[[], object], *, in_threads: bool = False) -> Memory | None:
    """Counting bitsandbytes' scales changes the source, so that a baseline without them is not compared."""
    found = peak(weight_bytes(modules), generate, in_threads=in_threads)
    return Memory(found.peak_bytes, f"{found.source}, with scales") if found and any(map(_scales, modules)) else found


def modules_run_by(call: Callable[[], object]) -> tuple[list[Any], bool]:
    """The modules that a callable runs, and whether it ran any in another thread."""
    called: dict[int, Any] = {}
    ran_in = set()

    def note(module: Any) -> None:
        called[id(module)] = module
        ran_in.add(threading.get_ident())

    with threads.around_modules(note):
        call()
    modules = {id(inner): inner for module in list(called.values()) for inner in module.modules()}
    return list(modules.values()), bool(ran_in - {threading.get_ident()})


def tensors(module: Any) -> Iterator[tuple[Any, bool]]:
    """Each tensor, and whether it is a parameter or buffer. Quantized layers keep repacked weights as attributes."""
    for value in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
        yield from ((part, True) for part in _parts(value))
    for value in (*vars(module).values(), *_scales(module)):
        if isinstance(value, torch.Tensor):
            yield from ((part, False) for part in _parts(value))


def _scales(module: Any) -> list[Any]:
    """bitsandbytes keeps its scales in separate objects: for 4 bits, for double quantization, and for 8 bits."""
    if not type(module).__module__.startswith("bitsandbytes"):
        return []
    weight = getattr(module, "weight", None)
    state = getattr(weight, "quant_state", None)
    owners = (state, getattr(state, "state2", None), weight, getattr(module, "state", None))
    return [value for owner in owners for value in getattr(owner, "__dict__", {}).values() if torch.is_tensor(value)]


def _parts(tensor: Any) -> Iterator[Any]:
    """A quantized tensor subclass has the shape of the full weight, and its data in tensors inside."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _parts(getattr(tensor, name))
    elif tensor.layout == torch.strided:
        yield tensor


def _offloaded_to(module: Any) -> str:
    """accelerate leaves a placeholder where it offloaded a weight, and a hook that knows where it went."""
    weights = getattr(getattr(module, "_hf_hook", None), "weights_map", None)
    prefix, loader = getattr(weights, "prefix", ""), getattr(weights, "dataset", None)
    return "disk" if any(name.startswith(prefix) for name in getattr(loader, "index", None) or ()) else "cpu"


def _added_on_cuda(generate: Callable[[], object]) -> int:
    devices.synchronize()
    before = {}
    for index in devices.cuda_in_use():
        torch.cuda.reset_peak_memory_stats(index)
        before[index] = torch.cuda.memory_allocated(index)
    generate()
    return int(sum(torch.cuda.max_memory_allocated(index) - held for index, held in before.items()))


def _added_on_cpu(generate: Callable[[], object]) -> int | None:
    """The resident size misses tensors that reuse freed pages, so follow the allocator through the profiler."""
    if torch.autograd._profiler_enabled():
        return None
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        torch.autograd._enable_record_function(False)  # Recording the operators too would take twice as long.
        try:
            generate()
        finally:
            torch.autograd._enable_record_function(True)
    # The raw events: building the profiler's own tables takes longer than the generation.
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=methodcaller("start_ns" if events and hasattr(events[0], "start_ns") else "start_us"))
    return int(max(accumulate((event.nbytes() for event in events), initial=0)))
