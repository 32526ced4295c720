import pytest

from support import paced_backend

SWEEP = """
    @pytest.mark.llmperf(model="m", backend="paced")
    def test_depth(llmperf):
        curve = llmperf.sweep(depths=range(0, 8001, 1000), new_tokens=32)
"""


@pytest.fixture(autouse=True)
def backend(project):
    paced_backend.install(project)


def test_curve_is_measured_drawn_and_exported(project):
    project.write("""
        def test_depth(llmperf, llmperf_models):
            model = llmperf_models.load("m", backend="paced")
            curve = llmperf.sweep(model, depths=[8000, 0, 4000, 2000], new_tokens=32)
            assert list(curve) == [0, 2000, 4000, 8000]
            assert curve[2000].tokens_per_second == pytest.approx(1000 / 12)
            assert curve[2000].ttft_s is None
            assert (curve.base_s, curve.per_1000_s) == pytest.approx((0.01, 1e-3), 1e-3)
            assert curve.cliff is None
            curve.assert_tokens_per_second(min=55)
            curve.assert_slowdown(max=1.81)
            with pytest.raises(AssertionError, match="71.4 tokens/s at depth 4,000, under the minimum of 80.0"):
                curve.assert_tokens_per_second(min=80)
            with pytest.raises(AssertionError, match="slowdown is 1.80, over the limit of 1.5"):
                curve.assert_slowdown(max=1.5)
            with pytest.raises(ValueError, match="Assert on the Curve"):
                llmperf.assert_ttft(max_s=1)
            curve.to_csv("out/curve.csv")
    """)
    result = project.check()
    result.assert_outcomes(passed=1)
    assert (project.path / "out/curve.csv").read_text().splitlines()[::4] == [
        "depth,new_tokens,tokens_per_second",
        "8000,32,55.5556",
    ]
    result.stdout.fnmatch_lines(
        ["speed over depth: *test_depth", "  fit * 10.0 ms a token, plus 1 ms for each 1,000 *", "*100 tokens/s |[*]*"]
    )
    assert project.entries[0]["curve"]["points"][1] == [2000, pytest.approx(1000 / 12), None]


def test_slowdown_at_depth_goes_red_and_says_from_where(project):
    project.write(SWEEP)
    project.update().assert_outcomes(passed=1)
    project.check().assert_outcomes(passed=1)
    assert (project.verdicts, project.workers) == (["pass"], 1)

    result = project.check(DEEP=1.5)

    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        ["regressed: decode 50% slower per token from depth 4,000 (62.7 -> 41.8 tokens/s, 33% fewer)"]
    )
    assert project.entries[0]["curve"]["worse"] == [4000, 8000]
    assert project.entries[0]["curve"]["cliff"] == {"depth": 4000, "factor": pytest.approx(1.5, 0.01)}


def test_lack_of_memory_keeps_the_points_and_names_the_depth(project):
    project.write(SWEEP + "        assert max(curve) + 1000 == curve.out_of_memory_at == int(os.environ['ROOM'])")
    project.update(ROOM=7000).assert_outcomes(passed=1)
    project.check(ROOM=7000).assert_outcomes(passed=1)

    result = project.check(ROOM=3000)

    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        ["regressed (out_of_memory): Memory ran out at depth 3,000, and the baseline reached 6,000."]
    )


def test_bad_input_and_unknown_speeds_are_named(project):
    project.write("""
        import itertools

        @pytest.mark.llmperf(model="m", backend="paced", context=5000)
        def test_depth(llmperf):
            for depths, words in [
                (4096, "such as range"), ([], "1 to 10,000 depths"), (itertools.count(), "1 to 10,000 depths"),
                ([-1], "A depth must be"), ([1.5], "A depth must be"), ([0, 4990], "context=5118"),
            ]:
                with pytest.raises(ValueError, match=words):
                    llmperf.sweep(depths=depths)
            with pytest.raises(ValueError, match="depth of a callable"):
                llmperf.sweep(stream, depths=[0])
            curve = llmperf.sweep(depths=[0, 1000, 4000])
            with pytest.raises(KeyError, match="memory ran out at 4000"):
                curve[4000]
            with pytest.raises(AssertionError, match="Memory ran out at depth 4,000"):
                curve.assert_tokens_per_second(min=1)
    """)
    project.check(ROOM=2000).assert_outcomes(passed=1)


def test_other_depths_are_stale(project):
    project.write(SWEEP)
    project.update(processes=1)
    project.write(SWEEP.replace("8001", "4001"))
    project.check().assert_outcomes(failed=1)
    assert project.verdicts == ["stale"]
