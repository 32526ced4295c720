"""A result starts with what happened, and ends with the one command that fits."""

import pytest
from msgspec.structs import replace
from sample_runs import outcome, paired

from pytest_llmperf.records.measurement import Source
from pytest_llmperf.records.verdicts import PackageChange, Paired
from pytest_llmperf.report import advice
from pytest_llmperf.report.explanation import explain
from pytest_llmperf.runner.settings import Settings

BUMP = outcome("t", first_us=184_000)
OWN_CODE = replace(paired("t"), paired=None)
BOTH = replace(OWN_CODE, changed=(PackageChange("engine", "1", "2"),))
DOUBT = outcome("t", count=1, first_us=112_000)


def settings(**fields):
    return Settings(root=".", baselines="baselines", **fields)


@pytest.mark.parametrize(
    ("judged", "fields", "command"),
    [
        (BUMP, {}, "llmperf bisect t"),
        (BUMP, {"against": ("a<2",), "new_side": ("a==3",)}, "llmperf bisect t '--good=a<2' --bad=a==3"),
        (BUMP, {"update": True}, 'llmperf accept t --reason "..."'),
        (OWN_CODE, {}, "git diff 1a1a1a1a -- app.py"),
        (OWN_CODE, {"against": ("git:a",), "new_side": ("git:b",)}, "git diff 1a1a1a1a 5e5e5e5e -- app.py"),
        (BOTH, {}, "git diff 1a1a1a1a -- app.py"),
        (replace(BOTH, measurement=replace(BOTH.measurement, source=Source(used=("engine",)))), {}, "llmperf bisect t"),
        (replace(OWN_CODE, code=replace(OWN_CODE.code, files=())), {}, "llmperf doctor"),
        (DOUBT, {}, "once the machine is quiet: pytest --llmperf t"),
        (DOUBT, {"update": True}, "once the machine is quiet: pytest --llmperf-update t"),
        (replace(DOUBT, reason="baseline_contended"), {}, "once the machine is quiet: pytest --llmperf-update t"),
        (DOUBT, {"confirm": False}, "pytest --llmperf-against=baseline t"),
        (replace(DOUBT, paired=Paired(8, "baseline")), {}, "pytest --llmperf t --llmperf-processes=16"),
        (replace(DOUBT, paired=Paired(3, "a")), {"against": ("a",)}, "llmperf ab t --old=a --processes=6"),
    ],
)
def test_the_last_line(judged, fields, command):
    assert explain(judged, settings(**fields)).splitlines()[-1] == f"  next      {command}"


@pytest.mark.parametrize("reason", ["answers_changed", "output_lost"])
def test_wrong_answers_are_not_sent_to_the_doctor(reason):
    assert "doctor" not in explain(replace(OWN_CODE, reason=reason, code=replace(OWN_CODE.code, files=())), settings())


def test_doubt_says_what_could_go_unseen():
    noisy = replace(DOUBT.metrics["ttft_s"], reason="too_noisy", detectable=1.28)
    text = explain(replace(DOUBT, reason="too_noisy", metrics={"ttft_s": noisy}))
    assert "A slowdown of up to 128% could go unseen in this run (first token)." in text


def test_accept_is_offered_only_for_what_is_sure():
    assert "llmperf accept" in advice.if_meant([DOUBT, BUMP], settings())
    assert advice.if_meant([DOUBT], settings()) is None
    assert advice.if_meant([BUMP], settings(against=("git:main",))) is None


def test_detail_comes_only_when_asked_for():
    plain, verbose = (explain(BUMP, settings(), verbose=each).splitlines() for each in (False, True))
    assert plain == [
        "regressed: first token 84% slower (101 ms -> 184 ms)",
        "  changed   transformers 4.53.3 -> 4.54.1",
        "  next      llmperf bisect t",
    ]
    assert [line.split()[0] for line in verbose if line not in plain] == ["judged", "timed", "machine"]
    assert verbose[-1] == plain[-1]
