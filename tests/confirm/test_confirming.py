"""Doubt is settled by running the baseline's code too. HOST slows the whole machine, which makes doubt."""

import json
from xml.etree import ElementTree

import pytest

SAME = "--llmperf-machine=there"
DOUBTS = [pytest.param([SAME], {"HOST": 2.5}, id="a slow machine"), pytest.param([], {}, id="other hardware")]


@pytest.mark.parametrize(("flags", "variables"), DOUBTS)
def test_an_innocent_commit_passes_and_a_slow_one_is_red(app, flags, variables):
    app.record()
    recorded = app.commit()
    app.edit(0.02, "innocent")
    app.commit()

    app.check(*flags, "--llmperf-strict", **variables).assert_outcomes(passed=1)
    assert (app.verdicts, app.entries[0]["paired"]["against"]) == (["pass"], f"baseline at {recorded[:8]}")

    app.edit(0.025)
    slow = app.commit()
    result = app.check(*flags, **variables)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        [f"*compared  * pairs against baseline*commit {recorded[:8]} -> {slow[:8]}", "*files     app.py"]
    )
    assert app.entries[0]["metrics"]["tokens_per_second"]["change"] == pytest.approx(0.25, abs=0.01)
    assert (app.git("status", "--short"), app.git("rev-parse", "HEAD")) == ("", slow)


@pytest.mark.slow
def test_accept_moves_the_reference_for_every_machine_that_has_none(app):
    app.record()
    app.commit()
    app.edit(0.025)
    app.check("--llmperf-machine=here").assert_outcomes(failed=1)

    assert app.llmperf("accept", "--reason=Safer", "--processes=2").ret == 0

    assert not any("turn" in each["processes"][0]["trials"][0] for each in app.baselines().values())
    app.commit()
    for machine in ("here", "a-third"):
        app.check(f"--llmperf-machine={machine}", "--llmperf-strict").assert_outcomes(passed=1)


def test_a_sure_slowdown_that_both_sides_would_share_stands(app):
    app.record()
    app.commit()
    app.check(SAME, DECODE=1.2).assert_outcomes(failed=1)
    assert "paired" not in app.entries[0]


def test_nothing_is_rebuilt_for_a_clear_pass(app):
    app.record()
    app.commit()
    app.edit(0.02, "innocent")
    app.check(SAME).assert_outcomes(passed=1)
    assert (app.workers, app.entries[0]["code"]["files"]) == (1, [])  # Only a comment has changed.


@pytest.mark.slow
def test_the_recorded_code_is_not_cleared_by_pairs_with_itself(app):
    (app.path / "native.conf").write_text("Python never opens this.")
    app.record()
    app.commit()
    (app.path / "README.md").write_text("Words.")
    app.commit()
    result = app.check(SAME, "--llmperf-strict", HOST=2.5, DECODE=1.3)
    result.stdout.fnmatch_lines(["*cannot rule out a regression: code and packages are unchanged*"])
    assert (result.ret, app.verdicts, app.workers) == (0, ["inconclusive"], 1)

    (app.path / "native.conf").write_text("But a library may.")
    app.check(SAME, HOST=2.5).assert_outcomes(passed=1)
    assert app.entries[0]["paired"]


@pytest.mark.slow
def test_an_answer_that_the_recorded_code_may_have_lost_does_not_pass(app):
    app.write("""
        def test_chat(llmperf):
            llmperf.measure(lambda: stream(count=int(os.environ.get("TOKENS", 16))), trials=2)
    """)
    app.record()
    app.commit()
    app.check(SAME, TOKENS=3).assert_outcomes(failed=1)
    assert app.entries[0]["reason"] == "output_lost"


@pytest.mark.slow
def test_a_carried_loss_is_added_to_what_pairs_find(app):
    app.record()
    ((path, baseline),) = app.baselines().items()
    path.write_text(json.dumps(baseline | {"carried": {"tokens_per_second": 1.2}}))
    app.commit()
    app.check().assert_outcomes(failed=1)
    assert app.entries[0]["paired"]


@pytest.mark.slow
def test_a_baseline_that_was_recorded_before_its_code_was_committed_is_rebuilt(app):
    app.commit()
    app.edit(0.01)
    app.record()
    app.commit()
    app.edit(0.015)
    app.check().assert_outcomes(failed=1)


@pytest.mark.slow
def test_measurements_of_one_test_from_different_commits(app):
    app.write("""
        import app
        def test_chat(llmperf):
            llmperf.measure(lambda: stream(gap_s=app.GAP_S), name="first")
            "BOTH" in os.environ and llmperf.measure(lambda: stream(gap_s=app.GAP_S), name="second")
    """)
    app.record(BOTH=1)
    app.commit()
    app.edit(0.03)
    app.check(SAME)
    app.llmperf("accept", "--reason=Safer", "--processes=1")
    app.commit()
    app.check(BOTH=1).assert_outcomes(failed=1)
    assert app.verdicts == ["pass", "regressed"]


@pytest.mark.slow
def test_an_update_replaces_a_noisy_baseline_and_absorbs_no_slowdown(app):
    app.write("""
        import app, random
        def test_chat(llmperf):
            noise = random.Random(os.getpid() if "NOISE" in os.environ else 0)
            spread = float(os.environ.get("NOISE", 0))
            llmperf.measure(lambda: stream(gap_s=app.GAP_S * (1 + spread * noise.random())))
    """)
    app.record(NOISE=1)
    app.commit()
    noisy = app.files()
    app.record(DECODE=2.5, HOST=2.5)
    assert (app.verdicts, app.files()) == (["inconclusive"], noisy)

    app.edit(0.026)
    app.record().assert_outcomes(failed=1)
    assert app.files() == noisy

    app.edit(0.02, "innocent")
    app.record().assert_outcomes(passed=1)
    assert app.files() != noisy


def test_without_confirmation_doubt_is_an_outcome_of_its_own(app):
    app.record()
    app.commit()
    result = app.check(SAME, "--llmperf-confirm=never", "--llmperf-strict", "--junitxml=junit.xml", HOST=2.5)
    assert (result.ret, result.parseoutcomes()) == (0, {"inconclusive": 1})
    assert ElementTree.parse(app.path / "junit.xml").find(".//skipped").get("message").startswith("inconclusive (")
    app.check(SAME, "--llmperf-confirm=never", "--llmperf-fail-inconclusive", HOST=2.5).assert_outcomes(failed=1)
    app.check("--llmperf-confirm=always").stderr.fnmatch_lines(["*Give auto or never*"])


@pytest.mark.parametrize("spec", ["git:HEAD", "baseline"])
@pytest.mark.slow
def test_against_a_spec_stored_times_decide_nothing(app, spec):
    app.record()
    app.commit()
    against = SAME, f"--llmperf-against={spec}", "--llmperf-json=run.json"
    app.pytest(*against, DECODE=0.5).assert_outcomes(passed=1)
    assert app.entries[0]["paired"]["against"].startswith(spec)
    app.edit(0.025)
    app.pytest(*against).assert_outcomes(failed=1)
    assert app.llmperf("ab", f"--old={spec}", SAME).ret == 1


@pytest.mark.slow
def test_the_ini_twin_waits_for_a_flag_and_leaves_an_update_alone(app):
    app.configure("llmperf_against = git:HEAD")
    app.commit()
    app.edit(0.025)
    app.pytest().assert_outcomes(skipped=1)
    app.check().assert_outcomes(failed=1)
    app.update(processes=1).assert_outcomes(passed=1)


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (["--llmperf-against=git:absent"], "*is a commit here*"),
        (["--llmperf-against=baseline", "--llmperf-against=x==1"], "*baseline stands alone*"),
        (["--llmperf-against=baseline", "--llmperf-update"], "*records nothing*"),
        (["--llmperf-against=baseline", "--llmperf-in-process"], "*a process for each side*"),
        (["--llmperf-against=cmd:false"], "*The old side cannot run*"),
    ],
)
def test_bad_input(app, flags, error):
    app.commit()
    result = app.pytest(*flags)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([error])


@pytest.mark.slow
def test_an_old_side_that_fails_gives_no_pass(app):
    (app.path / "app.py").write_text("")
    app.commit()
    app.edit(0.02)
    assert app.pytest("--llmperf-against=git:HEAD").parseoutcomes() == {"inconclusive": 1}


def test_an_expensive_call_that_is_slow_every_fourth_time_is_not_cleared_by_a_few_turns(app):
    app.write("""
        import app, itertools
        def test_chat(llmperf):
            calls = itertools.count()
            llmperf.measure(lambda: stream(gap_s=app.GAP_S if next(calls) % 4 == 1 else 0.1))
    """)
    app.edit(0.1)
    app.record()
    app.commit()
    app.edit(0.5)
    app.check(SAME).assert_outcomes(failed=1)
    assert (app.entries[0]["metrics"]["slow_calls_s"]["verdict"], "paired" in app.entries[0]) == ("regressed", True)
