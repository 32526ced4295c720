"""What a call returned: its floating-point numbers as a few projections, and the rest as a digest."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from numbers import Integral, Real
from typing import Any

import numpy as np

from pytest_llmperf.records.answers import Answers

_PROJECTIONS = 32
# Only so much of a large value is read.
_MOST_PARTS, _MOST_NUMBERS, _MOST_WORDS, _DEEPEST = 2_000, 2**18, 2_000, 8
_LARGEST = 1e15
# A short answer may well repeat itself, and counts as no loop.
_FEWEST_WORDS, _WORDS_A_PHRASE = 16, 3


def of(value: object) -> Answers:
    rest, numbers, texts = hashlib.sha256(), [np.zeros(0)], []
    for part in islice(_parts(value, _DEEPEST), _MOST_PARTS):
        if isinstance(part, np.ndarray):
            numbers.append(part)
        else:
            texts += [part] if isinstance(part, str) else []
            rest.update((part.encode(errors="replace") if isinstance(part, str) else part) + b"\0")
    return Answers(
        numbers=_projections(np.concatenate(numbers)),
        digest=rest.hexdigest()[:12],
        variety=variety(" ".join(texts)),
        is_empty=value is None or (isinstance(value, str | bytes | list | tuple | dict) and not value),
    )


def of_several(each_prompt: Sequence[Answers]) -> Answers:
    if len(each_prompt) == 1:
        return each_prompt[0]
    digests, ends = [each.digest for each in each_prompt], [end for each in each_prompt for end in each.variety or ()]
    has_numbers = all(each.numbers for each in each_prompt)
    return Answers(
        numbers=_projections(np.concatenate([each.numbers for each in each_prompt])) if has_numbers else (),
        digest=of(digests).digest if all(digests) else None,
        variety=(min(ends), max(ends)) if ends else None,
        is_empty=all(each.is_empty for each in each_prompt),
    )


def variety(text: str) -> tuple[float, float] | None:
    words = text.split(maxsplit=_MOST_WORDS)[:_MOST_WORDS]
    if len(words) < _FEWEST_WORDS:
        return (1.0, 1.0) if words else None
    phrases = list(zip(*(words[start:] for start in range(_WORDS_A_PHRASE)), strict=False))
    return (round(len(set(phrases)) / len(phrases), 2),) * 2


def _parts(value: Any, depth: int) -> Iterator[str | bytes | np.ndarray]:
    """An object of no known kind counts by its class alone."""
    if isinstance(value, str | bytes):
        yield value
    elif value is None or isinstance(value, Integral):
        yield (hex(int(value)) if value is not None else "").encode()
    elif isinstance(value, Real):
        yield np.array([float(value)])
    elif hasattr(value, "__array__") and hasattr(value, "reshape"):
        yield from _of_array(value)
    elif depth and (inner := _inner(value)) is not None:
        yield b"%d parts" % len(inner)
        for each in inner:
            yield from _parts(each, depth - 1)
    else:
        yield type(value).__name__.encode()


def _inner(value: Any) -> Sequence[object] | None:
    if isinstance(value, Mapping):
        return [value[key] for key in sorted(value, key=str)]
    if dataclasses.is_dataclass(value) or hasattr(type(value), "model_fields"):
        return _inner(getattr(value, "__dict__", None))
    return value if isinstance(value, list | tuple) else None


def _of_array(array: Any) -> Iterator[bytes | np.ndarray]:
    yield str(tuple(array.shape)).encode()
    if getattr(array, "is_sparse", False):
        rows = max(_MOST_NUMBERS * len(array) // max(array.numel(), 1), 1)
        array = array.narrow_copy(0, 0, min(rows, len(array))).to_dense()
    flat = array.reshape(-1)[:_MOST_NUMBERS]
    if hasattr(flat, "detach"):  # numpy knows neither torch's devices nor its bfloat16.
        flat = flat.detach().cpu()
        flat = flat.float() if flat.is_floating_point() else flat
    flat = np.asarray(flat)
    if flat.dtype.kind in "iub":
        yield flat.astype(np.int64).tobytes()
    elif "float" in flat.dtype.name:
        yield flat.astype(np.float64)


def _projections(numbers: np.ndarray) -> tuple[float, ...]:
    """Adds each number to one of a few sums, with a pseudo-random sign. That keeps distances, on average."""
    signs = np.frombuffer(hashlib.shake_128().digest(len(numbers)), np.uint8) % 2 * 2.0 - 1
    signed = signs * np.clip(np.nan_to_num(numbers, nan=_LARGEST), -_LARGEST, _LARGEST)
    return tuple(float(f"{each:.4g}") for each in np.bincount(np.arange(len(signed)) % _PROJECTIONS, signed))
