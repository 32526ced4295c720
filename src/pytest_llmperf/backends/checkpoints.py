"""Finding a checkpoint's files, in a folder or on the Hugging Face hub."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.model_spec import ModelSpec

_HUB_OPTIONS = ("token", "cache_dir", "local_files_only")


def hub_arguments(spec: ModelSpec) -> dict[str, Any]:
    """What every download of this model's files must share."""
    return {"revision": spec.revision} | {name: spec.options[name] for name in _HUB_OPTIONS if name in spec.options}


def read_config(spec: ModelSpec) -> dict[str, Any]:
    """The checkpoint's config.json. It is the first file touched, so a missing model is reported from here."""
    subfolder = spec.options.get("subfolder", "")
    if Path(spec.model).exists():
        path = Path(spec.model, subfolder, "config.json")
    else:
        with hub_errors(spec):
            from huggingface_hub import hf_hub_download

            path = Path(hf_hub_download(spec.model, "config.json", subfolder=subfolder, **hub_arguments(spec)))
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise InputError(f"Cannot read {path}: {cause}. Give the folder that holds a saved model.") from None
    if not isinstance(config, dict):
        raise InputError(f"{path} is not a model's configuration. Give the folder that holds a saved model.")
    return config


@contextmanager
def hub_errors(spec: ModelSpec) -> Iterator[None]:
    """Turn the hub client's long errors into one that names the model."""
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", spec.model):
        raise InputError(f"Model {spec.model!r} was not found: no such file or folder. Check the path.")
    try:
        yield
    except (ImportError, InputError):
        raise
    except Exception as error:  # The client's errors share no base class across its releases.
        cause = str(error).strip().partition("\n")[0][:160]
        raise InputError(
            f"Model {spec.model!r} was not found: it is no folder here, and the hub gave {type(error).__name__} "
            f"({cause}). Check the name and revision, the network, and `hf auth login` for a private model."
        ) from None
