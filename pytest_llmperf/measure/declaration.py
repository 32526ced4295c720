"""What the user declared, in the form that a baseline stores and is keyed by.

It must be the same in every process and checkout, and must give away no prompt, secret or local path.
"""

import enum
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pytest_llmperf.measure import images
from pytest_llmperf.measure.prompts import Prompt
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.limits import MAX_NESTING, clamp_number
from pytest_llmperf.records.model_spec import LOAD_KEYWORDS, ModelSpec
from pytest_llmperf.records.privacy import concealed, digest
from pytest_llmperf.records.units import some
from pytest_llmperf.records.workload import NATURAL, Messages, Workload

# Where files are kept and a server listens is no part of the work, and differs from one checkout to the next.
_LOCATIONS = ("cache_dir", "offload_folder", "local_files_only", "base_url", "api_key_env")
_LISTED_DEPTHS = 20
_PLAIN_WORD = re.compile(r"[\w.:/*?+=@%-]{0,100}")


def of_model(
    spec: ModelSpec | None, workload: Workload, root: Path, prompts: Sequence[Prompt] = (), keyword: str = "prompts"
) -> dict[str, Any]:
    """`spec` is `None` for a wrapped model. `keyword` gave the `prompts`."""
    declared: dict[str, Any] = {"model": "wrapped"}
    if spec is not None:
        declared = {name: _plain(getattr(spec, name), root) for name in LOAD_KEYWORDS if getattr(spec, name)}
        if spec.tokenizer is not None and not isinstance(spec.tokenizer, str):
            declared["tokenizer"] = "an object"
    if workload.task in ("generate", "transcribe"):
        declared["new_tokens"] = NATURAL if workload.natural else workload.new_tokens
    if lengths := workload.prompt_tokens:
        declared["prompt_tokens"] = lengths[0] if len(set(lengths)) == 1 else list(lengths)
    elif workload.text:
        declared["prompt" if workload.prompt else "messages"] = digest(_as_declared(workload.text))
    given = {
        "task": workload.task != "generate" and workload.task,
        "images": some(
            each.declared for text in (workload.text, *(each.text for each in prompts)) for each in images.of(text)
        ),
        "batch_size": workload.batch_size > 1 and workload.batch_size,
        "cached_tokens": workload.cached_tokens,
        "audio_s": workload.audio_s,
        "most_tokens": workload.natural and workload.new_tokens,
        "generate": _plain(workload.generate, root),
    }
    return concealed(declared | {name: value for name, value in given.items() if value} | _of_prompts(prompts, keyword))


def of_sweep(spec: ModelSpec | None, workload: Workload, depths: Sequence[int], root: Path) -> dict[str, Any]:
    declared = {name: value for name, value in of_model(spec, workload, root).items() if name != "prompt_tokens"}
    many = f"{len(depths)} from {depths[0]} to {depths[-1]} ({digest(depths)})"
    return declared | {"depths": list(depths) if len(depths) <= _LISTED_DEPTHS else many}


def of_callable(keywords: Mapping[str, Any], root: Path, prompts: Sequence[Prompt] = ()) -> dict[str, Any]:
    keyword = "conversation" if "conversation" in keywords else "prompts"
    described = {name: value for name, value in keywords.items() if name != keyword}
    return concealed({"model": "callable", **_plain(described, root), **_of_prompts(prompts, keyword)})


def _of_prompts(prompts: Sequence[Prompt], keyword: str) -> dict[str, str]:
    return {keyword: f"{len(prompts)} ({digest([_as_declared(each.text) for each in prompts])})"} if prompts else {}


def _as_declared(text: str | Messages) -> str | Messages:
    return text if isinstance(text, str) else images.as_declared(text)


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """A line for each declared value that differs, starting with its name."""
    return _differences(concealed(old), concealed(new), "")


def _differences(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str) -> list[str]:
    found = []
    for name in sorted(old.keys() | new.keys()):
        before, after = old.get(name), new.get(name)
        if isinstance(before or {}, dict) and isinstance(after or {}, dict) and (before or after):
            found += _differences(before or {}, after or {}, f"{prefix}{name}.")
        elif before != after:
            found.append(f"{prefix}{name} {_show(before)} -> {_show(after)}")
    return found


def _plain(value: Any, root: Path, depth: int = 0) -> Any:
    if depth > MAX_NESTING:
        raise InputError(
            f"options= and generate= may be nested {MAX_NESTING} deep at most. Check that no value contains itself."
        )
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, bool | int):
        return value
    if isinstance(value, float):
        return clamp_number(value)
    if isinstance(value, str | os.PathLike):
        return _text(str(value), root)
    if isinstance(value, Mapping):
        kept = {str(key): item for key, item in value.items() if key not in _LOCATIONS}
        return {key: _plain(item, root, depth + 1) for key, item in kept.items()}
    if isinstance(value, list | tuple | set | frozenset):
        items = [_plain(item, root, depth + 1) for item in value]
        return items if isinstance(value, list | tuple) else sorted(items, key=str)
    return _plain(_stand_in(value), root, depth + 1)


def _stand_in(value: object) -> object:
    """An object's repr may hold an address or its library's defaults, and neither was declared."""
    if type(value).__name__ in ("dtype", "device"):
        return str(value).removeprefix("torch.")
    if hasattr(value, "__index__"):
        return value.__index__()
    # The configuration objects of transformers tell which fields differ from the defaults.
    changed = value.to_diff_dict() if hasattr(value, "to_diff_dict") else {}
    fields = {name: item for name, item in changed.items() if not name.startswith("_") and "version" not in name}
    return {"class": type(value).__name__, **fields}


def _text(text: str, root: Path) -> str:
    text = re.sub(r"(?<=://)[^/@]*@", "", text)
    if Path(text).is_absolute():
        inside = Path(text).is_relative_to(root)
        text = Path(text).relative_to(root).as_posix() if inside else Path(text).name
    return text if _PLAIN_WORD.fullmatch(text) else digest(text)


def _show(value: object) -> str:
    return "unset" if value is None else str(value)
