"""Costs that repeated trials hide: new inputs, loading, imports and an idle server. Energy is here too."""

import sys

import pytest

from support import gpus, paced_server
from support.project import QUICK

pytestmark = pytest.mark.slow


def test_a_cost_for_each_new_prompt_is_red_and_one_for_all_raises_no_word(project):
    project.write("""
        compiled = set()

        def embed(text):
            shape = len(text) if "EACH_SHAPE" in os.environ else None
            sleep(0.005 if shape in compiled else 0.3)
            compiled.add(shape)

        def test_embed(llmperf):
            llmperf.measure(embed, prompts=["a" * size for size in range(1, 6)])
    """)
    assert "cache" not in project.update().stdout.str().partition("llmperf ==")[2]
    assert project.check().ret == 0
    result = project.check(EACH_SHAPE=1)
    result.stdout.fnmatch_lines(["regressed: first call on a prompt 295 ms slower*", "*cause*new inputs: only the*"])


def test_slower_imports_are_remarked_on_and_gated_on_request(project):
    (project.path / "engine.py").write_text(
        "import os\nfrom support.injected import sleep\nsleep(float(os.environ.get('IMPORT', 10)))"
    )
    project.write("""
        import engine

        def test_chat(llmperf):
            llmperf.measure(stream, tolerance={"import_s": "50%"} if "GATED" in os.environ else None)
    """)
    project.update().assert_outcomes(passed=1)
    result = project.check(IMPORT=40)
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["*import*10.0 s*40.0 s*"])
    project.check(IMPORT=40, GATED=1).stdout.fnmatch_lines(["regressed: import 300% slower*"])


@pytest.mark.parametrize(
    ("fault", "reason", "line"),
    [("--spin", "more_cpu", "idle CPU*higher"), ("--load-mib=200", "more_memory", "memory while loading*higher")],
)
def test_a_server_that_spins_or_holds_more_while_it_loads_is_red(project, fault, reason, line):
    project.configure(injected=False)
    project.write(f"""
        def test_chat(llmperf, llmperf_models):
            command = [{sys.executable!r}, {paced_server.__file__!r}, "--port={{port}}", *os.environ["FLAGS"].split()]
            llmperf.measure(llmperf_models.serve(command, model="m"), new_tokens=2, prompt_tokens=8)
    """)
    flags = *QUICK, "--llmperf-processes=2", "--llmperf-confirm=never"
    project.update(*flags, FLAGS="").assert_outcomes(passed=1)
    assert project.check(*flags, FLAGS="").ret == 0
    project.check(*flags, FLAGS=fault).stdout.fnmatch_lines([f"regressed: {line}*"])
    assert project.entries[0]["reason"] == reason


def test_energy_is_the_counters_and_unknown_on_a_shared_gpu(project):
    project.write("""
        from pytest_llmperf.machine import nvml
        from support import injected

        @pytest.mark.llmperf(model="m", backend="simulated", new_tokens=10)
        def test_chat(llmperf, monkeypatch):
            watts, users = int(os.environ.get("WATTS", 300)), {os.getpid(), *[2**30] * ("SHARED" in os.environ)}
            monkeypatch.setattr(nvml, "used_millijoules", lambda _: round(1e3 * watts * (1 + injected.now())))
            monkeypatch.setattr(nvml, "compute_pids", lambda _: users)
            result = llmperf.measure(tolerance=None if "SHARED" in os.environ else {"joules_per_token": "10%"})
            result.assert_energy(max_joules_per_token=10)
            assert result.joules_per_token == pytest.approx(watts * 0.02, rel=1e-3)
    """)
    one_gpu = gpus.use(project, count=1)
    project.update(**one_gpu).assert_outcomes(passed=1)
    project.check(WATTS=450, **one_gpu).stdout.fnmatch_lines(["regressed: energy a token 50% higher*"])
    project.check(WATTS=600, **one_gpu).stdout.fnmatch_lines(["*joules_per_token is 12*over*"])
    project.check(SHARED=1, **one_gpu).stdout.fnmatch_lines(["*GPU that no other program uses*"])
