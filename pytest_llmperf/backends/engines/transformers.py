"""Hugging Face transformers, and every quantized checkpoint that it loads itself."""

import importlib.util
from typing import Any

import transformers
from packaging.version import Version
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from pytest_llmperf.backends import checkpoints
from pytest_llmperf.backends.load_warnings import logged_warnings
from pytest_llmperf.backends.pytorch import devices, dtypes
from pytest_llmperf.backends.pytorch.engine import GenerateEngine
from pytest_llmperf.records.model_spec import ModelSpec

# transformers would import this during the first load, and add seconds to its time.
importlib.import_module("transformers.modeling_utils")

# One test must run on both sides of a bump, so either spelling is taken and this release's is passed on.
_DTYPE = "dtype" if Version(transformers.__version__).release >= (4, 56) else "torch_dtype"


def load(spec: ModelSpec) -> GenerateEngine:
    device = devices.choose(spec.device)
    config = checkpoints.read_config(spec)
    options = {"trust_remote_code": False, **spec.options}
    # Without "auto", releases before 5 load a 16-bit checkpoint as float32.
    dtype = options.pop("dtype", options.pop("torch_dtype", "auto"))
    options[_DTYPE] = dtypes.resolve(dtype)
    if spec.revision:
        options["revision"] = spec.revision
    if "max_memory" in options:
        options.setdefault("device_map", "auto")
    elif device != "cpu" and importlib.util.find_spec("accelerate"):
        options.setdefault("device_map", {"": device})
    seq2seq = config.get("is_encoder_decoder")
    auto = AutoModelForSeq2SeqLM if seq2seq else AutoModelForCausalLM
    with logged_warnings(spec) as warned:
        model = auto.from_pretrained(spec.model, **options)
    if "device_map" not in options and device != "cpu":
        model.to(device)
    return GenerateEngine("transformers", model, tokenizer=spec, context=spec.context, warnings=warned)


def wrap(model: Any, tokenizer: Any) -> GenerateEngine:
    return GenerateEngine("transformers", model, tokenizer=tokenizer)
