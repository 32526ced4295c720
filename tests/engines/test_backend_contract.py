"""What every backend promises, checked on the real engines."""

import json
import shutil
import weakref
from itertools import pairwise

import pytest
from engine_cases import PROMPT, TINY, generate, generate_batch, params

from pytest_llmperf.backends import InputError, Request, random_models, registry
from pytest_llmperf.backends.pool import Pool
from pytest_llmperf.measure.deadline import Deadline
from pytest_llmperf.measure.kinds.sweep import SweepKind
from pytest_llmperf.measure.lengths import LengthsMet
from pytest_llmperf.measure.model_subject import ModelSubject
from pytest_llmperf.measure.trials import TrialPlan
from pytest_llmperf.records.workload import Workload
from support import timing

CONTEXT = 300
pytestmark = pytest.mark.parametrize("case", params(), indirect=True)


@pytest.fixture(scope="module")
def engine(case):
    pool = Pool(print)
    slot = pool.load(case.spec(context=CONTEXT))
    yield pool.engine(slot)
    pool.unload(slot)


def subject(engine, **workload):
    return ModelSubject("the model", engine, Workload.from_keywords(workload))


@pytest.mark.parametrize(("prompt_tokens", "new_tokens"), [(1, 1), (40, 7), (CONTEXT - 3, 3)])
def test_one_rising_time_for_each_token(engine, prompt_tokens, new_tokens):
    timed = subject(engine, prompt_tokens=prompt_tokens, new_tokens=new_tokens)
    timed.prepare()
    times = timed.generate()
    assert len(times) == new_tokens
    assert all(earlier < later for earlier, later in pairwise([0, *times]))


def test_workload_beyond_the_context_is_refused(engine):
    with pytest.raises(InputError, match=f"context={CONTEXT + 1}"):
        subject(engine, prompt_tokens=CONTEXT - 3, new_tokens=4)


def test_every_trial_evaluates_the_whole_prompt(case, engine):
    count = count_llama_cpp_tokens if case.backend == "llama-cpp" else count_embedded_tokens
    # The last new token is never fed back.
    assert [count(engine, lambda: generate(engine, new_tokens=4)) for _ in range(3)] == [len(PROMPT) + 3] * 3


def test_cached_prefix_is_not_computed_again(case, engine):
    count = count_llama_cpp_tokens if case.backend == "llama-cpp" else count_embedded_tokens
    timed = subject(engine, prompt_tokens=100, cached_tokens=80, new_tokens=4)
    for _ in range(2):
        timed.prepare()
        assert (count(engine, timed.generate), timed.cached_tokens) == (20 + 3, 80)
    timed.close()


@pytest.mark.parametrize("depths", [(0, 8, 16, 24), (10, 12, 100, 290)], ids=["contiguous", "overlapping-and-apart"])
def test_sweep_grows_one_cache(case, engine, depths, monkeypatch):
    count = count_llama_cpp_tokens if case.backend == "llama-cpp" else count_embedded_tokens
    computed, generate_once = [], engine.generate

    def counted(request, on_step):
        replies = []
        tokens = count(engine, lambda: replies.append(generate_once(request, on_step)))
        computed.extend([] if request.cached_tokens is None else [tokens])
        return replies[0]

    monkeypatch.setattr(engine, "generate", counted)
    sweep = SweepKind("it", engine, depths, 8, TrialPlan(Deadline(None), warmup=0), LengthsMet(), lambda _: False)
    seen = timing.take_turns(sweep, len(depths), count_memory=True)
    assert [(trial.depth, len(trial.waits_us)) for trial in sweep.trials] == [(depth, 8) for depth in depths]
    # Each position once, and again where windows overlap. llama.cpp's counter never reads below one prompt token.
    assert sum(computed) == pytest.approx(depths[-1] + 7 + (6 if depths[0] else 1), abs=4)
    assert seen.notes == ()


def count_llama_cpp_tokens(engine, call):
    from pytest_llmperf.backends.engines.llama_cpp import releases

    releases.reset_counters(engine.model.ctx)
    call()
    counters = releases.counters(engine.model.ctx)
    return counters.n_p_eval + counters.n_eval


def count_embedded_tokens(_engine, call):
    import torch

    counts = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _types, arguments=(), keywords=None):
            if function is torch.nn.functional.embedding:
                counts.append(arguments[0].numel())
            return function(*arguments, **keywords or {})

    with Watch():
        call()
    return sum(counts)


def test_end_of_text_stops_only_a_natural_answer(case, engine, pool, tmp_path):
    original = random_models.checkpoint(TINY, registry.by_name(case.backend).random_format, print)
    folder = shutil.copytree(original, tmp_path / "model")
    end = generate(engine)[0]
    end_text_with(end, folder)
    ending, steps = pool.engine(pool.load(case.spec(folder))), []
    assert len(generate(ending, new_tokens=8)) == 8
    ending.reset()
    ending.generate(Request([PROMPT], 8, {}, may_stop=True), steps.extend)
    assert steps == [end]


def test_a_natural_answer_is_cut_off_where_the_context_ends(engine):
    found = timing.timed(subject(engine, prompt_tokens=CONTEXT - 3, new_tokens="natural"), 1, warmup=0)
    assert len(found.trials[0].waits_us) == 3
    assert "cut off at 3 tokens" in found.notes[0]


def end_text_with(token, folder):
    if (folder / "model.gguf").exists():
        import gguf

        reader = gguf.GGUFReader(folder / "model.gguf", "r+")
        reader.fields["tokenizer.ggml.eos_token_id"].parts[-1][0] = token
        reader.data.flush()
    else:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": token}))


def test_sampling_follows_the_seed(engine):
    sampling = {"temperature": 5.0, "top_k": 4, "top_p": 0.9, "new_tokens": 12}
    sampled = generate(engine, **sampling)
    # Some GPU kernels sum in no fixed order, which now and then swaps two near-equal tokens.
    # With no fixed seed, there would be 4 ** 4 equally likely starts.
    starts = [tuple(generate(engine, **sampling | {"new_tokens": 4})) for _ in range(6)]
    assert max(map(starts.count, starts)) >= 3
    assert generate(engine, **sampling, seed=1) != sampled
    assert generate(engine, new_tokens=12) != sampled


def test_top_k_of_one_and_temperature_of_zero_are_greedy(engine):
    greedy = generate(engine, new_tokens=2)
    assert generate(engine, new_tokens=2, temperature=0) == greedy
    assert generate(engine, new_tokens=2, temperature=2.0, top_k=1) == greedy


def test_text_and_chat_are_tokenized(case, engine):
    # The random models have three special tokens, and then one for each byte.
    def ids(text):
        return [byte + 3 for byte in text.encode()]

    # llama-cpp-python 0.2.20 opens each text with a token, whatever the model says.
    opening = [1] if case.backend == "llama-cpp" and not hasattr(engine.model, "metadata") else []
    assert engine.tokenize("Hi é") == [*opening, *ids("Hi é")]
    chat = engine.tokenize([{"role": "user", "content": "Hi"}])
    assert chat == [1, *ids("user\nHi"), 2, *ids("\n"), 1, *ids("assistant\n")]


def test_batch_is_generated_in_full_or_refused(case, engine):
    prompts = [PROMPT, PROMPT[:9]]
    if case.backend in ("llama-cpp", "exllamav2", "exllamav3"):
        with pytest.raises(InputError, match="one sequence at a time"):
            generate_batch(engine, prompts)
    else:
        assert [len(row) for row in generate_batch(engine, prompts, new_tokens=3)] == [3, 3]


def test_describes_what_is_in_use(case, engine):
    setup = engine.describe()
    assert setup.backend == case.backend
    assert list(setup.weight_bytes) == ["cuda:0" if case.device == "cuda" else "cpu"]
    assert f"on {case.device}" in setup.settings["kv_cache"]
    assert {"attention", "threads", "build"} <= set(setup.settings)
    if case.backend != "transformers":
        assert 4 <= float(setup.settings["bits"]) < 5
        assert setup.settings["kernel"]
    # That warning of llama-cpp-python 0.2.20 holds a fraction, and no path.
    assert not any("/" in warning for warning in setup.warnings if "mismatch in special tokens" not in warning)


def test_peak_memory_leaves_out_other_models(case, engine, pool):
    def peak():
        return engine.peak_memory(lambda: generate(engine, new_tokens=2))

    generate(engine, new_tokens=2)
    alone, weight_bytes = peak(), sum(engine.describe().weight_bytes.values())
    assert alone.peak_bytes > weight_bytes
    assert alone.source.endswith(f"on {case.device}")
    other = pool.load(case.spec())
    assert peak().peak_bytes == pytest.approx(alone.peak_bytes, abs=weight_bytes / 2)
    pool.unload(other)


def test_unload_releases_the_memory(case, engine, pool):
    generate(engine, new_tokens=2)  # What libraries keep for the life of the process is now in place.
    before = held_by_torch_on_cuda(case)
    slot = pool.load(case.spec())
    loaded = pool.engine(slot)
    generate(loaded, new_tokens=2)
    model, weight_bytes = weakref.ref(loaded.model), sum(loaded.describe().weight_bytes.values())
    native = weakref.ref(loaded.model._model) if case.backend == "llama-cpp" else model
    pool.unload(slot)
    assert model() is None
    assert native() is None
    assert held_by_torch_on_cuda(case) - before < weight_bytes / 10


def held_by_torch_on_cuda(case):
    if case.device == "cpu" or case.backend == "llama-cpp":
        return 0
    import torch

    return torch.cuda.memory_allocated()


def test_wrapped_model_is_described_alike_and_left_usable(engine, pool):
    slot = pool.wrap(engine.model, None)
    wrapped = pool.engine(slot)
    assert wrapped.describe().backend == engine.describe().backend
    assert wrapped.describe().gpu_share == engine.describe().gpu_share
    assert len(generate(wrapped)) == 6
    assert wrapped.peak_memory(lambda: generate(wrapped, new_tokens=2)).peak_bytes > 0
    pool.unload(slot)
    assert len(generate(engine)) == 6
