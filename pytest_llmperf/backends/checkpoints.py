"""Finding a checkpoint's files, in a folder or on the Hugging Face hub."""

import importlib.util
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pytest_llmperf.records.errors import InputError, UnavailableError
from pytest_llmperf.records.model_spec import ModelSpec
from pytest_llmperf.records.scrubbing import scrub

HUB_OPTIONS = ("token", "cache_dir", "local_files_only")
_LISTING_TIMEOUT_S = 10
_SHARD = re.compile(r"-\d{5}-of-\d{5}\.gguf$")


def hub_arguments(spec: ModelSpec) -> dict[str, Any]:
    """What every download of this model's files must share."""
    return {"revision": spec.revision} | {name: spec.options[name] for name in HUB_OPTIONS if name in spec.options}


def names_gguf(spec: ModelSpec) -> bool:
    return spec.file is not None or spec.model.lower().endswith(".gguf")


def read_config(spec: ModelSpec) -> dict[str, Any]:
    """The checkpoint's config.json. It is the first file touched, so a missing model is reported from here."""
    if names_gguf(spec):
        raise InputError(f"The {spec.backend} backend loads no GGUF file. Use backend='llama-cpp', or leave out file=.")
    subfolder = spec.options.get("subfolder", "")
    if Path(spec.model).exists():
        path = Path(spec.model, subfolder, "config.json")
    else:
        with _hub_errors(spec):
            from huggingface_hub import hf_hub_download

            path = Path(hf_hub_download(spec.model, "config.json", subfolder=subfolder, **hub_arguments(spec)))
    return _read_settings(path)


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise InputError(f"Cannot read {path}: {cause}. Give the folder that holds a saved model.") from None
    if not isinstance(config, dict):
        raise InputError(f"{path} is not a model's configuration. Give the folder that holds a saved model.")
    return config


def sentence_class(spec: ModelSpec) -> str | None:
    """The class of sentence-transformers that saved the checkpoint, if one did. Old releases name none."""
    if not _optional_file(spec, "modules.json"):
        return None
    path = _optional_file(spec, "config_sentence_transformers.json")
    return str((_read_settings(path) if path else {}).get("model_type", "SentenceTransformer"))


def _optional_file(spec: ModelSpec, name: str) -> Path | None:
    """The hub is asked once, and its cache remembers a file that is missing."""
    name = Path(spec.options.get("subfolder", ""), name).as_posix()
    if Path(spec.model).exists():
        return path if (path := Path(spec.model, name)).is_file() else None
    with suppress(InputError), _hub_errors(spec):
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        known = try_to_load_from_cache(spec.model, name, spec.options.get("cache_dir"), spec.revision)
        found = known or hf_hub_download(spec.model, name, **hub_arguments(spec))
        return Path(found) if isinstance(found, str) else None
    return None


def needs_sentence_transformers(config: Mapping[str, Any], saved_by: str | None) -> bool:
    """Whether transformers would leave out the model's head. It loads a classifier's, and pooling costs nothing."""
    is_classifier = "ForSequenceClassification" in str(config.get("architectures"))
    return saved_by not in (None, "SentenceTransformer") and not is_classifier


def folder(spec: ModelSpec) -> Path:
    """The checkpoint on this machine, for an engine that cannot download."""
    subfolder = spec.options.get("subfolder", "")
    if Path(spec.model).exists():
        return Path(spec.model, subfolder)
    with _hub_errors(spec):
        from huggingface_hub import snapshot_download

        wanted = ["*.json", "*.safetensors", "*.jinja", "*.model", "*.txt"]
        return Path(snapshot_download(spec.model, allow_patterns=wanted, **hub_arguments(spec)), subfolder)


def file_names(spec: ModelSpec) -> list[str]:
    """The files of the folder or the repository. If the hub is out of reach, the files that were downloaded before."""
    if Path(spec.model).exists():
        return _names_in(Path(spec.model))
    with _hub_errors(spec):
        from huggingface_hub import model_info, snapshot_download

        def downloaded() -> list[str]:
            return _names_in(Path(snapshot_download(spec.model, **hub_arguments(spec) | {"local_files_only": True})))

        if spec.options.get("local_files_only"):
            return downloaded()
        try:
            token = spec.options.get("token")
            info = model_info(spec.model, revision=spec.revision, token=token, timeout=_LISTING_TIMEOUT_S)
        except Exception as error:
            try:
                return downloaded()
            except OSError:
                raise error from None
        return sorted(file.rfilename for file in info.siblings or ())


def gguf_file(spec: ModelSpec) -> Path:
    """The one GGUF file that the spec picks. If it is split, every part is fetched and the first is returned."""
    if Path(spec.model).is_file():
        return Path(spec.model)
    parts = gguf_parts(spec)
    if Path(spec.model).exists():
        return Path(spec.model, parts[0])
    with _hub_errors(spec):
        from huggingface_hub import hf_hub_download

        paths = [hf_hub_download(spec.model, part, **hub_arguments(spec)) for part in parts]
    return Path(paths[0])


def gguf_parts(spec: ModelSpec) -> list[str]:
    """The names of the parts of the GGUF file that the spec picks. Nothing is downloaded."""
    if spec.model.lower().endswith(".gguf") and spec.file is None:
        raise InputError(
            f"Model {spec.model!r} was not found: no such file. Check the path. For a file on the hub, "
            "give the repository as the model, and the file's name as file=."
        )
    names = [name for name in file_names(spec) if name.lower().endswith(".gguf")]
    models: dict[str, list[str]] = {}
    for name in names:
        models.setdefault(_SHARD.sub(".gguf", name), []).append(name)
    pattern = (spec.file or "*").lower()
    picked = [whole for whole, parts in models.items() if any(_matches(name, pattern) for name in (whole, *parts))]
    if not models:
        raise InputError(f"{spec.model!r} holds no GGUF file. Give a .gguf file, or a repository that has one.")
    if len(picked) != 1:
        problem = f"file={spec.file!r} matches {len(picked)} of the" if spec.file else "There are several"
        choices = ", ".join(picked or models)
        raise InputError(f"{problem} GGUF files in {spec.model!r}. Pick one with file=: {choices:.600}")
    return models[picked[0]]


def _matches(name: str, pattern: str) -> bool:
    # Publishers differ on the case of a type such as Q4_K_M.
    return fnmatchcase(name.lower(), pattern) or fnmatchcase(Path(name).name.lower(), pattern)


def _names_in(path: Path) -> list[str]:
    files = (*path.glob("*"), *path.glob("*/*"))
    return sorted(file.relative_to(path).as_posix() for file in files if file.is_file())


@contextmanager
def _hub_errors(spec: ModelSpec) -> Iterator[None]:
    """Turn the hub client's long errors into one that names the model."""
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", spec.model):
        raise InputError(f"Model {spec.model!r} was not found: no such file or folder. Check the path.")
    if importlib.util.find_spec("huggingface_hub") is None:
        raise UnavailableError(
            f"{spec.model!r} is not a local file or folder, and downloading a model needs huggingface_hub. Install it "
            "with: pip install huggingface_hub"
        )
    try:
        yield
    except (ImportError, InputError):
        raise
    except Exception as error:  # The client's errors share no base class across its releases.
        cause = scrub(str(error)).strip().partition("\n")[0][:160]
        raise InputError(
            f"Model {spec.model!r} was not found: there is no such folder, and the Hugging Face Hub gave "
            f"{type(error).__name__} ({cause}). Check the name, the revision and the network. For a private model, "
            "run `hf auth login`."
        ) from None
