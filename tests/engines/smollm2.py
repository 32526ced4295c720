"""SmolLM2-135M-Instruct, quantized here into each format and kept in the cache folder.

Weights are rounded to the nearest level. GPTQ's and AWQ's searches would choose better levels, but they take a
CPU many minutes, and they leave the format and the kernels the same.
"""

import json
import os
import shutil
from pathlib import Path

import numpy as np
from filelock import FileLock

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP = 32
# Read now, since pytester moves the home folder.
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pytest-llmperf", "tests")


def quantized(file_format):
    """The folder of the model as "gguf", "gptq" or "awq"."""
    folder = _CACHE / f"smollm2-135m-{file_format}-1"
    _CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            from huggingface_hub import snapshot_download
            from safetensors.torch import load_file

            source = Path(snapshot_download(REPOSITORY, allow_patterns=["config.json", "tok*.json", "*.safetensors"]))
            weights = {name: each.float().numpy() for name, each in load_file(source / "model.safetensors").items()}
            partial = folder.with_suffix(".partial")
            partial.mkdir(exist_ok=True)
            if file_format == "gguf":
                _write_gguf(source, weights, partial / "model.Q8_0.gguf")
            else:
                _write_4_bit(source, weights, partial, file_format)
            partial.rename(folder)
    return folder


def _write_4_bit(source, weights, folder, method):
    from safetensors.numpy import save_file

    tensors = {}
    for name, values in weights.items():
        if name.endswith("_proj.weight"):
            parts = _PACK[method](*_round(values))
            tensors |= {name.removesuffix("weight") + part: np.ascontiguousarray(each) for part, each in parts.items()}
        else:
            tensors[name] = values.astype(np.float16)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    settings = {"bits": 4, "group_size": GROUP}
    settings |= {"sym": True, "desc_act": False} if method == "gptq" else {"version": "gemm", "zero_point": True}
    config = json.loads((source / "config.json").read_text())
    config |= {"torch_dtype": "float16", "quantization_config": {"quant_method": method, **settings}}
    (folder / "config.json").write_text(json.dumps(config))
    if method == "gptq":
        (folder / "quantize_config.json").write_text(json.dumps(settings))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, folder / name)


def _round(values):
    """Levels about a zero point of 8, as (inputs, outputs), and scales, as (groups, outputs)."""
    groups = values.T.reshape(-1, GROUP, len(values))
    scales = (np.abs(groups).max(axis=1) / 7.5).clip(min=1e-6).astype(np.float16)
    levels = (np.rint(groups / scales[:, None]) + 8).clip(0, 15).astype(np.uint32)
    return levels.reshape(-1, len(values)), scales


def _pack_rows(levels, order=range(8)):
    eights = levels.reshape(len(levels), -1, 8)
    return sum(eights[..., source] << np.uint32(4 * place) for place, source in enumerate(order)).view(np.int32)


def _pack_gptq(levels, scales):
    return {
        "qweight": _pack_rows(levels.T).T,
        "qzeros": _pack_rows(np.full(scales.shape, 7, np.uint32)),  # Stored less one.
        "scales": scales,
        "g_idx": np.arange(len(levels), dtype=np.int32) // GROUP,
    }


def _pack_awq(levels, scales):
    return {
        "qweight": _pack_rows(levels, order=(0, 2, 4, 6, 1, 3, 5, 7)),
        "qzeros": _pack_rows(np.full(scales.shape, 8, np.uint32)),
        "scales": scales,
    }


_PACK = {"gptq": _pack_gptq, "awq": _pack_awq}


def _write_gguf(source, weights, path):
    import gguf

    config = json.loads((source / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    _add_tokenizer(writer, source, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_width, kind = config["hidden_size"] // config["num_attention_heads"], gguf.GGMLQuantizationType.Q8_0
    for name, values in weights.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # transformers rotates the two halves of a head against each other, and llama.cpp its neighbours.
            values = values.reshape(-1, 2, head_width // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        new_name = names.get_name(name, try_suffixes=[".weight"])
        if values.ndim == 1:
            writer.add_tensor(new_name, values)
        else:
            writer.add_tensor(new_name, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer, source, config):
    import gguf

    tokenizer = json.loads((source / "tokenizer.json").read_bytes())
    vocabulary, special = tokenizer["model"]["vocab"], {each["content"] for each in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if each in special else gguf.TokenType.NORMAL for each in tokens])
    writer.add_token_merges(
        [each if isinstance(each, str) else " ".join(each) for each in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(json.loads((source / "tokenizer_config.json").read_bytes())["chat_template"])
