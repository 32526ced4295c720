import pytest
from msgspec.structs import replace

from pytest_llmperf.judge.outcomes import judge
from pytest_llmperf.records.metrics import resolve_tolerances
from pytest_llmperf.report.explanation import explain
from pytest_llmperf.runner.baselines import Baselines
from pytest_llmperf.runner.settings import Settings
from support.records import MACHINE, PACKAGES, baseline, measurement, process
from support.replay import side

TOLERANCES = resolve_tolerances()


def test_a_tokenizer_that_splits_more_finely_does_not_hide_a_slowdown():
    old = baseline(processes=(process(prompt_tokens=500),) * 5)
    new = measurement(processes=(process(first_us=180_000, prompt_tokens=900),))
    outcome = judge(new, old, TOLERANCES)
    assert outcome.verdict == "regressed"
    assert outcome.notes == ("The prompt is now 900 tokens, and was 500.",)


def test_small_steps_do_not_creep_in_behind_improvements(tmp_path):
    current, verdicts = baseline(), []
    for step in range(1, 6):
        new = side("new")
        new.log.packages = PACKAGES
        update = Baselines(Settings(root=str(tmp_path), baselines=str(tmp_path)))
        update.store.save(current, PACKAGES)
        stepped = process(first_us=round(100_000 * 0.7**step), gap_us=round(20_000 * 1.025**step))
        outcome = update.judge(measurement(processes=(stepped,) * 5), TOLERANCES, new, records=True)
        current = update.to_record(outcome) or current
        verdicts.append(outcome.verdict)
    assert (verdicts[0], verdicts[-1]) == ("improved", "regressed")
    assert current.processes[0].trials[0].waits_us[1] <= 20_000 * 1.051


def test_the_nearest_hardware_is_the_one_described():
    far, near = replace(MACHINE, gpu="T4", cores=2), replace(MACHINE, cores=8)
    outcome = judge(measurement(), None, TOLERANCES, other_machines=[far, near])
    assert outcome.message.endswith("The nearest differs in cores (8 there, 16 here).")


def test_the_engine_leads_the_changed_packages():
    old = {"aiohttp": "1", "certifi": "1", "idna": "1", "rich": "1", "transformers": "4.53.3"}
    new = {"aiohttp": "2", "certifi": "2", "idna": "2", "added": "1", "transformers": "4.54.1"}
    run = measurement(processes=(process(first_us=200_000),))
    text = explain(judge(run, baseline(), TOLERANCES, old_packages=old, new_packages=new))
    assert "changed   transformers 4.53.3 -> 4.54.1, aiohttp 1 -> 2, certifi 1 -> 2, and 3 more packages" in text


@pytest.mark.parametrize("name", ["two\nlines", "\x1b[2J"])
def test_a_name_cannot_drive_the_terminal(name):
    headline, step = explain(judge(measurement(name, name=name), None, TOLERANCES)).split("\n")
    assert (headline + step).isprintable()
