"""Faults and harmless changes of a real model. Run it to print the drift of each, for docs/figures.md.

    python tests/engines/answer_cases.py [MODEL] [--releases 4.51.3 ...] [--servers PROGRAM ...]

It needs `tests` and `examples` on PYTHONPATH. With releases of transformers, or builds of llama-server, it compares
each with the first.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgspec
import smollm2

from pytest_llmperf.backends import ModelSpec
from pytest_llmperf.backends.pool import Pool
from pytest_llmperf.judge.answers import compare
from pytest_llmperf.measure.lengths import LengthsMet
from pytest_llmperf.measure.model_subject import ModelSubject
from pytest_llmperf.records.answers import Answers, for_a_baseline
from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.workload import Workload


def answers_of(engine, **workload):
    workload = Workload.from_keywords(workload or {"prompt_tokens": 128})
    return ModelSubject("the model", engine, workload, LengthsMet()).predict()


def against(old, new):
    """As a check would find it."""
    gated = msgspec.structs.replace(new, gated=True)
    return compare(Measurement(id="test", answers=for_a_baseline(old)), Measurement(id="test", answers=gated))


@contextmanager
def loaded(model, backend=None, device="cpu", **options):
    pool = Pool(lambda _: None)
    slot = pool.load(ModelSpec(str(model), backend, device, options=options))
    try:
        yield pool.engine(slot)
    finally:
        pool.unload(slot)


def module(engine, ending):
    return next(each for name, each in engine.model.named_modules() if name.endswith(ending))


@contextmanager
def wrong_rope_base(engine):
    """A tenth of the right one."""
    import torch

    rotary = module(engine, "model.rotary_emb")
    right = rotary.inv_freq
    rotary.inv_freq = right * 10 ** (torch.arange(len(right), device=right.device) / len(right))
    yield
    rotary.inv_freq = right


def skipped_layer(engine):
    def passed_through(_module, arguments, keywords, output):
        given = arguments[0] if arguments else keywords["hidden_states"]
        return (given, *output[1:]) if isinstance(output, tuple) else given

    middle = sum(name.endswith(".input_layernorm") for name, _ in engine.model.named_modules()) // 2
    return module(engine, f"layers.{middle}").register_forward_hook(passed_through, with_kwargs=True)


def position_lost_in_the_cache(engine):
    """Only a step that decodes one token is wrong."""

    def stuck(_module, arguments, keywords):
        states, positions = (*arguments, *keywords.values())
        return (states, positions * 0 if positions.shape[-1] == 1 else positions), {}

    return module(engine, "model.rotary_emb").register_forward_pre_hook(stuck, with_kwargs=True)


def rounded_to(bits):
    @contextmanager
    def rounded(engine):
        weights = [each for name, each in engine.model.named_parameters() if name.endswith("_proj.weight")]
        originals = [each.data for each in weights]
        for each in weights:
            groups = each.data.float().reshape(-1, smollm2.GROUP)
            scales = groups.abs().amax(1, keepdim=True).clamp(min=1e-9) / (2 ** (bits - 1) - 0.5)
            each.data = ((groups / scales).round() * scales).reshape(each.shape).to(each.dtype)
        yield
        for each, original in zip(weights, originals, strict=True):
            each.data = original

    return rounded


@contextmanager
def other_threads(_engine):
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(before % 2 + 1)
    yield
    torch.set_num_threads(before)


FAULTS = {
    "a wrong RoPE base": wrong_rope_base,
    "a skipped layer": skipped_layer,
    "a fault in the cached path": position_lost_in_the_cache,
}
HARMLESS = {"8 bits": rounded_to(8), "other threads": other_threads}
HARMLESS_OPTIONS = {
    "bfloat16": {"dtype": "bfloat16"},
    "float16": {"dtype": "float16"},
    "eager attention": {"dtype": "float32", "attn_implementation": "eager"},
}


def of_changes(model, workload):
    with loaded(model, dtype="float32") as engine:
        yield "float32", answers_of(engine, **workload)
        for name, change in (HARMLESS | FAULTS | {"4 bits": rounded_to(4)}).items():
            with change(engine):
                yield name, answers_of(engine, **workload)
    for name, options in HARMLESS_OPTIONS.items():
        with loaded(model, **options) as engine:
            yield name, answers_of(engine, **workload)


def of_releases(model, releases):
    for release in releases:
        with tempfile.TemporaryDirectory() as folder:
            install = [shutil.which("uv") or "uv", "pip", "install", "--quiet", f"--python={sys.executable}"]
            subprocess.run([*install, f"--target={folder}", f"transformers=={release}"], check=True)
            environment = os.environ | {"PYTHONPATH": os.pathsep.join([folder, os.environ["PYTHONPATH"]])}
            said = subprocess.check_output([sys.executable, __file__, model, "--print"], env=environment)
        yield release, msgspec.json.decode(said.splitlines()[-1], type=Answers)


def of_servers(programs):
    (gguf,) = smollm2.quantized("gguf").glob("*.gguf")
    for program, *flags in [*([each] for each in programs), [programs[0], "--rope-freq-base", "10000"]]:
        with ExitStack() as stack:
            pool = Pool(lambda _: None)
            spec = ModelSpec("chat", "openai", options={"endpoint": "chat"})
            slot = pool.serve(spec, (program, "-m", str(gguf), "--port", "{port}", *flags), 120)
            stack.callback(pool.unload, slot)
            subject = ModelSubject("the server", pool.engine(slot), Workload.from_keywords({"new_tokens": 2}))
            subject.generate()
            yield " ".join([Path(program).parents[1].name, *flags]), subject.predict()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=smollm2.REPOSITORY)
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--releases", nargs="+")
    parser.add_argument("--servers", nargs="+")
    parser.add_argument("--print", action="store_true", help=argparse.SUPPRESS)
    asked = parser.parse_args()
    workload = {"prompt_tokens": asked.prompt_tokens}
    if asked.print:
        with loaded(asked.model) as engine:
            print(msgspec.json.encode(answers_of(engine, **workload)).decode())
        return
    rows = of_releases(asked.model, asked.releases) if asked.releases else of_changes(asked.model, workload)
    rows = of_servers(asked.servers) if asked.servers else rows
    first_name, first = next(rows)
    for name, answers in rows:
        print(f"{name}, against {first_name}:", *against(first, answers).lines, flush=True)


if __name__ == "__main__":
    main()
