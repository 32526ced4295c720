import json
import re
import shutil

import pytest

from pytest_llmperf.backends import random_models
from pytest_llmperf.cli import main
from pytest_llmperf.records.samples import Health, Process, Trial
from pytest_llmperf.report import checkup
from support.records import MACHINE


def test_this_machine(capsys):
    assert main(["doctor"]) == 0
    assert re.match(r"This machine is (fit for timing|noisy).*\n  CPU .* usable cores\n  GPU ", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("probes_us", "health", "answer"),
    [
        ([5000, 5100] * 5, Health(other_cores=0), "fit for timing"),
        ([5000, 9000] * 5, Health(other_cores=0), "noisy: its speed varies by 80%"),
        ([5000] * 10, Health(gpu_users=2), "noisy: 2 other programs use the GPU"),
    ],
)
def test_fitness(probes_us, health, answer):
    probed = Process(health=health, trials=tuple(Trial(probe_us=each, waits_us=(each,)) for each in probes_us))
    assert checkup.of_machine(MACHINE, "580", probed).startswith(f"This machine is {answer}")


@pytest.mark.engine("transformers")
@pytest.mark.slow
def test_a_model_with_no_test_file(capsys, tmp_path):
    folder = shutil.copytree(random_models.checkpoint("random:llama-tiny", "dense", print), tmp_path / "model")
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"use_cache": False}))
    flags = ["--device=cpu", "--prompt-tokens=32", "--new-tokens=4", "--option=dtype=bfloat16"]
    assert main(["doctor", str(folder), *flags, f"--json={tmp_path}/doctor.json"]) == 0
    output = capsys.readouterr().out
    assert f"{folder} is slower than it should be" in output
    assert all(text in output for text in ("dtype bfloat16", "Python calls", "GB/s allows", "Set use_cache to true"))
    assert " million arithmetic operations" in output
    (entry,) = json.loads((tmp_path / "doctor.json").read_text())["tests"]
    assert "kv_cache_off" in [finding["code"] for finding in entry["findings"]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        pytest.param(["./no/model"], "was not found", marks=pytest.mark.engine("transformers")),
        (["random:llama-tiny", "--option=fast"], "--option takes NAME=VALUE"),
        (["random:llama-tiny", "--new-tokens=0"], "must be a whole number"),
        (["random:llama-tiny", "--before=1/0"], "--before failed with ZeroDivisionError"),
        (["--backend=transformers"], "These flags are for a model"),
    ],
)
def test_bad_input(capsys, arguments, message):
    assert main(["doctor", *arguments]) == 2
    assert message in capsys.readouterr().err
