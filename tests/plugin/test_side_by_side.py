import re

import pytest

from support import paced_backend

RACE = """
    def test_race(llmperf, llmperf_models):
        size = int(os.environ.get("SIZE", 10))
        fast = llmperf_models.load("fast", backend="paced", options={"size": size})
        slow = llmperf_models.load("slow", backend="paced", options={"size": size, "pace": 2})
        race = llmperf.compare({"fast": fast, "slow": slow}, prompt_tokens=100, new_tokens=16, trials=4, warmup=0)
        race.assert_faster("fast", than="slow", by="50%")
"""


@pytest.fixture(autouse=True)
def backend(project):
    paced_backend.install(project)


def generations(project):
    return "".join(name[0] for name in (project.path / "generations.log").read_text().split())


def test_trials_alternate_and_give_ratios(project):
    project.write(
        RACE
        + """
        assert race["slow"].latency_s == pytest.approx(2 * race["fast"].latency_s, 1e-3)
        race.assert_faster("fast", than="slow", metric="tokens_per_second")
        with pytest.raises(AssertionError, match="fast could not be shown to be 150% faster than slow.* 2.00 times"):
            race.assert_faster("fast", than="slow", by="150%")
        with pytest.raises(AssertionError, match="0.50 times"):
            race.assert_faster("slow", than="fast")
        with pytest.raises(ValueError, match="Did you mean 'slow'"):
            race.assert_faster("fast", than="sloe")
        with pytest.raises(ValueError, match="percent sign"):
            race.assert_faster("fast", than="slow", by=0.1)
    """
    )
    result = project.check()
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["side by side: *test_race, against *", "* tokens/s (100% slower) * slow"])
    result.stdout.fnmatch_lines(["2 measurements are new (no_baseline): *", "  next      pytest --llmperf-update"])
    assert result.stdout.str().count("no baseline yet") == 1
    assert {"".join(sorted(turn)) for turn in re.findall("..", generations(project)[:10])} == {"fs"}
    first, second = project.entries
    assert (first["name"], first["ratios"], first["notes"]) == ("fast", {}, [])
    low, high = second["ratios"]["tokens_per_second"]["interval"]
    assert (low, high) == pytest.approx((2 / 1.1275, 2 * 1.1275), 1e-3)


def test_each_side_has_a_baseline(project):
    project.write(RACE)
    project.update().assert_outcomes(passed=1)
    project.check(SLOWER="slow").assert_outcomes(failed=1)
    assert project.verdicts == ["pass", "regressed"]


def test_models_that_do_not_fit_together_run_one_after_the_other(project):
    project.write(RACE)
    result = project.check(SIZE=60)
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["*do not fit in memory together*"])
    assert generations(project) == "".join(sorted(generations(project)))
    assert project.entries[1]["ratios"]["latency_s"]["value"] == pytest.approx(2, 1e-3)


def test_unequal_work_is_warned_of(project):
    project.write("""
        def test_race(llmperf, llmperf_models):
            sides = {
                name: llmperf_models.load(name, backend="paced", options={"bytes_a_token": len(name)})
                for name in ("a", "bb")
            }
            llmperf.compare({**sides, "mine": lambda: stream(count=20)}, name="chat", prompt="x" * 100, new_tokens=16)
    """)
    result = project.check()
    result.stdout.fnmatch_lines(
        ["*unequal work*prompt tokens (a 100, bb 50); tokens of output (a 16, bb 16, mine 20)*"]
    )
    assert [entry["name"] for entry in project.entries] == ["chat/a", "chat/bb", "chat/mine"]


def test_equal_sides_are_not_faster_and_an_invalid_side_is_named(project):
    project.write("""
        def test_equal(llmperf):
            with pytest.raises(ValueError, match="two or more targets"):
                llmperf.compare({"a": stream})
            llmperf.compare({"a": stream, "b": stream}).assert_faster("a", than="b")

        def test_short(llmperf):
            llmperf.compare({"a": stream, "b": lambda: stream(count=3)}, new_tokens=16)
    """)
    result = project.check()
    result.assert_outcomes(failed=2)
    result.stdout.fnmatch_lines(["*a could not be shown to be 0% faster than b*"])
    assert [(each["name"], each["verdict"]) for each in project.entries if "short" in each["id"]] == [("b", "invalid")]


@pytest.mark.parametrize(("gap_s", "processes"), [(0.04, 1), (0.0215, 3)])
def test_an_undecided_assertion_gets_more_processes(project, gap_s, processes):
    project.write(f"""
        def test_race(llmperf):
            llmperf.compare({{"a": stream, "b": lambda: stream(gap_s={gap_s})}}).assert_faster("a", than="b")
    """)
    project.check().assert_outcomes(passed=1)
    assert project.workers == processes
