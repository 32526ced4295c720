"""Choosing the backend from the checkpoint, when the user names none."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pytest_llmperf.backends import checkpoints, random_models, registry
from pytest_llmperf.records.errors import InputError, UnavailableError
from pytest_llmperf.records.model_spec import ModelSpec

# The first backend that is installed is chosen. If none is, the test is skipped with a message about the first.
_LOADERS = {
    "gguf": ("llama-cpp",),
    "exl2": ("exllamav2",),
    "exl3": ("exllamav3",),
    "gptq": ("gptqmodel", "auto-gptq", "exllamav2"),
    "awq": ("autoawq", "gptqmodel"),
    "sentence-transformers": ("sentence-transformers",),
}
# Where the quantizers kept their settings before transformers gave them a place in config.json.
_SETTINGS_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_EXL2_FILE = re.compile(r"output(-\d+-of-\d+)?\.safetensors")
_LONGEST_HEADER = 2**26


class DetectedBackend(NamedTuple):
    backend: str
    why: str | None


def choose(spec: ModelSpec) -> DetectedBackend:
    """This may ask the hub, so keep the answer."""
    file_format, why = _format(spec)
    names = _LOADERS.get(file_format or "", ("transformers",))
    return DetectedBackend(next((name for name in names if not registry.by_name(name).missing), names[0]), why)


def _format(spec: ModelSpec) -> tuple[str | None, str | None]:
    if spec.model.startswith(random_models.PREFIX):
        return None, None
    if checkpoints.names_gguf(spec):
        return "gguf", "it is a GGUF file"
    config: dict[str, Any] = {}
    names: list[str] = []
    # A model that cannot be read is left to transformers' backend, which says why.
    with suppress(InputError, UnavailableError):
        config = checkpoints.read_config(spec)
    quantization = config.get("quantization_config")
    if isinstance(quantization, dict) and (method := str(quantization.get("quant_method") or "").lower()):
        return method, f"its quantization config says {method:.30}"
    with suppress(InputError, UnavailableError):
        names = checkpoints.file_names(spec)
    saved_by = checkpoints.sentence_class(spec) if "modules.json" in names else None
    if checkpoints.needs_sentence_transformers(config, saved_by):
        return "sentence-transformers", f"it is a {saved_by:.40}"
    return _format_by_files(spec, names) or (None, "it is not quantized" if config else None)


def _format_by_files(spec: ModelSpec, names: list[str]) -> tuple[str, str] | None:
    for name, method in _SETTINGS_FILES.items():
        if name in names:
            return method, f"it has a {name}"
    weights = [name for name in names if name.endswith((".safetensors", ".bin"))]
    if not weights and any(name.lower().endswith(".gguf") for name in names):
        return "gguf", "it holds only GGUF files"
    if any(_holds_exl2(spec, name) for name in weights if name.endswith(".safetensors")):
        return "exl2", "it holds EXL2 tensors"
    return None


def _holds_exl2(spec: ModelSpec, name: str) -> bool:
    if not Path(spec.model).exists():
        # Not worth a download: exllamav2's converter gives its files this name.
        return bool(_EXL2_FILE.fullmatch(name))
    try:
        with Path(spec.model, name).open("rb") as file:
            header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _LONGEST_HEADER)))
    except (OSError, ValueError):
        return False
    return isinstance(header, dict) and any(tensor.endswith(".q_invperm") for tensor in header)
