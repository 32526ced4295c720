"""Conversations and images on real engines. No time is judged: these tests count tokens and read stages."""

import re
import subprocess
import time
from statistics import fmean

import pytest
import smollm2

from pytest_llmperf.machine.energy import EnergyMeter
from pytest_llmperf.measure.callable_subject import CallableSubject
from pytest_llmperf.measure.deadline import Deadline
from pytest_llmperf.measure.trials import TrialPlan, run_trial
from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.samples import Process
from support.project import QUICK
from support.servers import LLAMA_SERVER

QUESTIONS = [f"Question {number}: what would you pack for a walk of {number} days, and why?" for number in range(1, 7)]
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
transformers, llama_cpp = pytest.mark.engine("transformers"), pytest.mark.engine("llama-cpp")


def gguf():
    return str(next(smollm2.quantized("gguf").glob("*.gguf")))


@pytest.mark.parametrize(
    "target",
    [
        pytest.param("load('random:llama-1b')", marks=[transformers, pytest.mark.gpu]),
        pytest.param(f"load({smollm2.REPOSITORY!r}, device='cpu')", marks=[transformers, pytest.mark.slow]),
        pytest.param("load(GGUF)", marks=llama_cpp),
        pytest.param(
            "serve(['llama-server', '-m', GGUF, '--port', '{port}', '-t', '1', '-c', '2048', '-np', '1'], model='m')",
            marks=[transformers, pytest.mark.program("llama-server", **LLAMA_SERVER)],
        ),
    ],
    ids=["gpu", "transformers", "llama-cpp", "llama-server"],
)
def test_a_conversation_reuses_all_but_its_last_reply_and_message(project, target):
    project.configure(injected=False)
    project.write(f"""
        GGUF = {gguf() if "GGUF" in target else None!r}

        def test_chat(llmperf, llmperf_models):
            model = llmperf_models.{target}
            exchanges = llmperf.measure(model, conversation={QUESTIONS}, new_tokens=4, trials=1, warmup=0).exchanges
            assert len(exchanges) == 6
            assert 2 * exchanges[0].reused_tokens < exchanges[1].prompt_tokens
            for before, after in zip(exchanges, exchanges[1:]):
                assert before.prompt_tokens - 1 <= after.reused_tokens <= before.prompt_tokens + 4
                assert after.prompt_tokens > before.prompt_tokens + 20
    """)
    project.check(*QUICK).assert_outcomes(passed=1)


@transformers
@pytest.mark.parametrize(
    ("model", "device"),
    [
        ("random:vlm-tiny", "cpu"),
        pytest.param("random:vlm-tiny", "cuda", marks=pytest.mark.gpu),
        pytest.param(SMOLVLM, "cpu", marks=pytest.mark.slow),
    ],
)
def test_the_encoder_gets_new_pixels_in_each_trial_and_none_is_stored(project, model, device):
    project.configure(injected=False)
    project.write(f"""
        from PIL import Image

        def test_image(llmperf, llmperf_models):
            handle, seen = llmperf_models.load({model!r}, device={device!r}), []
            patches = next(each for name, each in handle.model.named_modules() if name.endswith("patch_embedding"))
            patches.register_forward_pre_hook(lambda _, given: seen.append(float(given[0].double().sum())))
            Image.effect_noise((320, 24), 50).save("secret.png")
            result = llmperf.measure(handle, images=["secret.png"], prompt="What?", new_tokens=2, trials=2, warmup=0)
            assert len(set(seen)) == len(seen) > 2
            assert list(result.stages_s) == ["image preparation", "image encoder"]
            assert 0 < sum(result.stages_s.values()) < result.ttft_s
    """)
    project.update(*QUICK).assert_outcomes(passed=1)
    (baseline,) = project.baselines().values()
    assert re.fullmatch(r"320x24 sha256:\w{12}", baseline["declared"]["images"])
    assert max(map(len, re.findall(r"[\w+/]+", str(baseline) + str(project.entries)))) < 200


@pytest.mark.slow
@transformers
def test_a_slower_encoder_is_told_from_slower_preparation(project):
    project.write("""
        def slowed(owner, name, seconds):
            original = getattr(owner, name)
            setattr(owner, name, lambda *given, **named: (sleep(seconds), original(*given, **named))[1])

        def test_image(llmperf, llmperf_models):
            from transformers import LlavaProcessor

            handle = llmperf_models.load("random:vlm-tiny", device="cpu")
            slowed(LlavaProcessor, "apply_chat_template", float(os.environ.get("PREPARE", 0.1)))
            for name, module in handle.model.named_modules():
                if name.endswith(("patch_embedding", "lm_head")):
                    slowed(module, "forward", float(os.environ.get("ENCODE", 0.1)) if "patch" in name else 0.01)
            llmperf.measure(handle, images=[(64, 48)], new_tokens=2, trials=3)
    """)
    project.update(processes=1).assert_outcomes(passed=1)
    for variable, stage in [("PREPARE", "image preparation"), ("ENCODE", "image encoder")]:
        project.check("--llmperf-processes=1", **{variable: 0.4}).assert_outcomes(failed=1)
        (cause,) = [each for each in project.entries[0]["causes"] if "stage" in each]
        assert stage in cause


@transformers
def test_a_conversation_about_an_image_encodes_it_once_and_a_text_model_refuses_one(project):
    project.configure(injected=False)
    project.write("""
        def test_chat(llmperf, llmperf_models):
            workload = {"images": [(64, 48)], "conversation": ["What?", "Why?"], "new_tokens": 2, "trials": 1}
            with pytest.raises(ValueError, match="takes no images"):
                llmperf.measure(llmperf_models.load("random:llama-tiny", device="cpu"), **workload)
            result = llmperf.measure(llmperf_models.load("random:vlm-tiny", device="cpu"), **workload)
            first, second = result.exchanges
            assert second.reused_tokens >= first.prompt_tokens > 196
            assert ["image encoder" in each.stages_s for each in result.trials] == [True, False]
    """)
    project.check(*QUICK).assert_outcomes(passed=1)


@pytest.mark.gpu
@transformers
def test_energy_agrees_with_the_power_that_nvidia_smi_samples():
    import torch

    matrix = torch.ones(8192, 8192, device="cuda", dtype=torch.bfloat16)

    def stream():
        for token in range(64):
            for _ in range(10):
                matrix @ matrix
            yield token

    subject, meter, plan = CallableSubject(stream, {}), EnergyMeter(on_gpu=True), TrialPlan(Deadline(None))
    run_trial(subject, plan)
    run_trial(subject, plan)
    command = ["nvidia-smi", "--query-gpu=power.draw", "--format=csv,noheader,nounits", "--loop-ms=100"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as sampler:
        end_s, trials = time.monotonic() + 15, []
        while time.monotonic() < end_s:
            trials.append(run_trial(subject, plan, meter=meter))
        sampler.terminate()
        watts = fmean(map(float, sampler.stdout.read().split()))
    ours = METRICS["joules_per_token"].value([Process(trials=tuple(trials))])
    theirs = watts * fmean(trial.seconds for trial in trials) / 64
    print(f"{ours=} {theirs=}")
    assert ours == pytest.approx(theirs, rel=0.05)
