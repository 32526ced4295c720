"""`llmperf bisect` from end to end, on wheels that the tests build."""

import re
import shlex
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from support.processes import heed_ctrl_c, is_running, wait_for

slow = pytest.mark.slow


def with_work(is_slow):
    return f"def work():\n    for _ in range({3000 * is_slow}):\n        step()\ndef step(): ..."


def bump(shop, old, new, *flags):
    shop.install(*old)
    shop.record(*flags)
    shop.install(*new)


@slow
def test_the_command_of_a_red_test_finds_one_culprit_among_innocent_bumps_and_changes_nothing(shop):
    flags = "--llmperf-machine=rig", "--llmperf-baselines=kept here"
    shop.history("toy-engine", 0, 0, 1, 1)
    shop.history("toy-a", 0, 0)
    shop.release("toy-engine", "3rc1", 1)
    bump(shop, ["toy-engine==1", "toy-a==1"], ["toy-engine==4", "toy-a==2"], *flags)
    red = shop.run(shop.python, "-B", "-m", "pytest", "--llmperf", *flags)
    shop.commit("Record")
    frozen = shop.freeze()

    ended = shop.llmperf(*shlex.split(re.search(r"next +llmperf (.*)", red.stdout)[1]))

    assert ended.returncode == 0
    assert ended.json == {"format": 1, "culprits": [{"package": "toy-engine", "last_good": "2", "first_bad": "3"}]}
    assert "Culprit: toy-engine, last good 2, first bad 3" in ended.stdout
    assert "pin       pip install toy-engine==2" in ended.stdout
    assert re.search(r"```python\n.*def test_chat\(llmperf\):.*```", ended.stdout, re.DOTALL)
    assert "llmperf ab --old toy-engine==2 --new toy-engine==3 test_app.py::test_chat" in ended.stdout
    assert "llmperf: trying toy-engine" in ended.stderr
    assert " s left" not in ended.stderr
    assert (shop.freeze(), shop.git("status", "--short")) == (frozen, "")


@slow
def test_the_command_in_the_upstream_report_reproduces_it(shop):
    shop.history("toy-engine", 0, 1)
    shop.install("toy-engine==2")
    shop.write("""
        import toy_engine
        API_KEY = "sk-secret"
        def test_chat(llmperf): llmperf.measure(lambda: stream(0.1 + toy_engine.COST))
        def test_other(): ...
    """)
    _, output = shop.culprits("--good", "toy-engine==1")
    source, command = re.findall(r"```(?:python|sh)\n(.*?)\n```", output, re.DOTALL)
    (shop.path / "test_app.py").write_text(source)

    assert "test_other" not in source
    assert "sk-secret" not in output
    assert shop.llmperf(*shlex.split(command)[1:]).returncode == 1


@slow
def test_a_pair_that_is_guilty_only_together(shop):
    shop.history("toy-a", 0, 0, 0, 0)
    shop.history("toy-b", 0, 0)
    shop.history("toy-c", 0, 0, *['int(__import__("toy_a").VERSION >= "2")'] * 2)
    bump(shop, ["toy-a==1", "toy-b==1", "toy-c==1"], ["toy-a==4", "toy-b==2", "toy-c==4"])

    culprits, output = shop.culprits()

    assert culprits == [("toy-a", "1", "2"), ("toy-c", "2", "3")]
    assert "only together" in output


@slow
def test_of_packages_that_move_only_together_the_work_names_one(shop):
    for number in range(1, 6):
        shop.release("toy-core", str(number), int(number >= 4), code=with_work(number >= 4))
        shop.release("toy-api", str(number), needs=[f"toy-core=={number}"])
    shop.write("""
        import toy_core

        def test_chat(llmperf):
            slower = 1 + cost()
            llmperf.measure(lambda: (toy_core.work() for _ in stream(gap_s=0.02 * slower)))
    """)
    bump(shop, ["toy-api==1", "toy-core==1"], ["toy-api==5", "toy-core==5"])

    ended = shop.llmperf("bisect")

    moved = {"last_good": "3", "first_bad": "4"}
    assert ended.json["culprits"] == [{"package": "toy-core", **moved, "moves_with": [{"package": "toy-api", **moved}]}]
    assert "the time grew in its own code, and not in what moves with it: toy-api 3 -> 4" in ended.stdout
    assert "pip install toy-api==3 toy-core==3" in ended.stdout


WORKING = """
    import toy_engine

    def test_chat(llmperf):
        print(toy_engine.VERSION, file=open(os.environ["HF_HOME"] + "/releases.log", "a"))
        slower = 1 + cost()
        llmperf.measure(lambda: (toy_engine.work() for _ in stream(gap_s=0.02 * slower)))
"""


@slow
@pytest.mark.parametrize(("more_work_from", "is_run_often"), [(4, False), (3, True)], ids=["telling", "misleading"])
def test_steps_by_counted_work_spare_the_good_side_and_time_has_the_last_word(shop, more_work_from, is_run_often):
    for number in range(1, 6):
        shop.release("toy-engine", str(number), int(number >= 4), code=with_work(number >= more_work_from))
    shop.write(WORKING)
    shop.install("toy-engine==5")

    assert shop.culprits("--good", "toy-engine==1", HF_HOME=shop.wheels)[0] == [("toy-engine", "3", "4")]
    assert ((shop.wheels / "releases.log").read_text().split().count("1") > 3) == is_run_often


@slow
def test_spare_steps_that_only_count_run_side_by_side_and_find_a_slowdown_that_went_away(shop):
    for number in range(1, 10):
        is_slow = number not in (1, 7)
        shop.release("toy-engine", str(number), int(is_slow), code=with_work(is_slow))
    shop.write(WORKING)
    shop.install("toy-engine==9")

    ended = shop.llmperf("bisect", "--good", "toy-engine==1", HF_HOME=shop.wheels)

    assert [(each["last_good"], each["first_bad"]) for each in ended.json["culprits"]] == [("7", "8")]
    assert re.search(r"trying toy-engine 7 and toy-engine \d", ended.stderr)


@slow
def test_changed_answers_are_traced_with_one_worker_a_step(shop):
    for number in range(1, 7):
        shop.release("toy-engine", str(number), code=f"ANSWER = {'Lyon' if number >= 4 else 'Paris'!r}")
    shop.write("""
        import toy_engine

        def test_chat(llmperf):
            print(toy_engine.VERSION, file=open(os.environ["HF_HOME"] + "/releases.log", "a"))
            llmperf.measure(lambda: list(stream()) and toy_engine.ANSWER, same_answers=True)
    """)
    shop.install("toy-engine==6")

    culprits, output = shop.culprits("--good", "toy-engine==1", HF_HOME=shop.wheels)

    assert culprits == [("toy-engine", "3", "4")]
    assert "Changed answers in" in output
    # The ends are compared in full, and the two releases that the search ends on run once more.
    between = [each for each in (shop.wheels / "releases.log").read_text().split() if each not in "16"]
    assert sorted(between) == list("233445")


@slow
def test_broken_releases_in_the_middle_make_it_a_range(shop):
    shop.history("toy-engine", 0, 0, 0, 0, 0, 1, 1, 1)
    shop.release("toy-engine", "3", code="raise ImportError('no kernel')")
    shop.release("toy-engine", "4", needs=["toy-missing"])
    shop.release("toy-engine", "5", code="import os; os.abort()")
    shop.release("toy-engine", "6").write_text("cut off")
    bump(shop, ["toy-engine==1"], ["toy-engine==8"])

    ended = shop.llmperf("bisect")

    assert ended.json["culprits"] == [
        {"package": "toy-engine", "last_good": "2", "first_bad": "7", "between": ["3", "4", "5", "6"]}
    ]
    for line in ("3: it cannot run: ImportError: no kernel", "4: .*toy-missing", "5: .*SIGABRT", "6: .*be installed"):
        assert re.search(f"skipped +toy-engine {line}", ended.stdout)


@slow
def test_a_downgrade(shop):
    shop.history("toy-engine", 1, 1, 0, 0, 0)
    bump(shop, ["toy-engine==5"], ["toy-engine==1"])

    assert shop.culprits()[0] == [("toy-engine", "3", "2")]


@slow
def test_an_added_package(shop):
    shop.history("toy-engine", 0, 0)
    shop.history("toy-tracer", 1)
    bump(shop, ["toy-engine==1"], ["toy-engine==2", "toy-tracer==1"])

    culprits, output = shop.culprits()

    assert culprits == [("toy-tracer", None, "1")]
    assert "pip uninstall toy-tracer" in output


@slow
def test_an_added_package_that_the_project_now_imports_stays(shop):
    shop.history("toy-engine", 0, 1)
    shop.history("toy-new", 0)
    bump(shop, ["toy-engine==1"], ["toy-engine==2", "toy-new==1"])
    (shop.path / "conftest.py").write_text("import toy_new")

    assert shop.culprits()[0] == [("toy-engine", "1", "2")]


@slow
def test_each_test_gets_its_own_culprit_and_one_that_passes_is_left_alone(shop):
    shop.history("toy-a", 0, 1)
    shop.history("toy-b", 0, 2)
    shop.write("""
        @pytest.mark.parametrize("name", ["toy_a", "toy_b"])
        def test_part(llmperf, name):
            llmperf.measure(lambda: stream(gap_s=0.02 * (1 + __import__(name).COST)))

        def test_steady(llmperf):
            print(file=open(os.environ["HF_HOME"] + "/steady.log", "a"))
            llmperf.measure(stream)
    """)
    shop.environment["HF_HOME"] = str(shop.wheels)  # A side may write to a cache.
    bump(shop, ["toy-a==1", "toy-b==1"], ["toy-a==2", "toy-b==2"])
    (shop.wheels / "steady.log").unlink()

    assert sorted(shop.culprits()[0]) == [("toy-a", "1", "2"), ("toy-b", "1", "2")]
    assert (shop.wheels / "steady.log").read_text() == "\n"


NOISY = """
    import random

    def test_chat(llmperf):
        noise = random.Random(processes_so_far())
        process = noise.lognormvariate(0, 0.06)
        llmperf.measure(lambda: stream(gap_s=0.02 * (1 + cost()) * process * (1 + noise.expovariate(10))))
"""


@slow
def test_noise_does_not_mislead_it(shop):
    shop.history("toy-engine", 0, 0, 0, 0.4, 0.4, 0.4)
    shop.history("toy-a", 0, 0)
    shop.write(NOISY)
    bump(shop, ["toy-engine==1", "toy-a==1"], ["toy-engine==6", "toy-a==2"])

    assert shop.culprits()[0] == [("toy-engine", "3", "4")]


@slow
@pytest.mark.parametrize(
    ("variables", "place"),
    [({"DECODE": 2}, "look at   your own code"), ({"HOST": 1.6}, "look at   the machine"), ({}, "Nothing is slower")],
)
def test_with_no_guilty_package_it_says_where_to_look(shop, variables, place):
    shop.history("toy-engine", 0, 0)
    bump(shop, ["toy-engine==1"], ["toy-engine==2"])

    culprits, output = shop.culprits(**variables)

    assert culprits == []
    assert "no package is guilty" in output
    assert place in output


@pytest.mark.slow
def test_with_another_driver_it_points_there(shop):
    shop.record()
    (baseline,) = shop.path.glob("baselines/*/test_*.json")
    baseline.write_text(baseline.read_text().replace('"environment"', '"driver": "550.54", "environment"'))

    culprits, output = shop.culprits(DECODE=2)

    assert culprits == []
    assert "look at   the GPU's driver, which went from 550.54 to" in output


@slow
def test_a_good_release_that_cannot_be_had_is_named(shop):
    shop.history("toy-engine", 0, 1)
    bump(shop, ["toy-engine==1"], ["toy-engine==2"])
    next(shop.wheels.glob("toy_engine-1-*")).unlink()

    culprits, output = shop.culprits()

    assert culprits == []
    assert "look at   what could not be tried: toy-engine 1 -> 2" in output


@slow
def test_another_interpreter_as_the_good_side(shop):
    shop.history("toy-engine", 0, 0, 1)
    other = shop.make_venv("other")
    shop.install("toy-engine==1", python=other)
    shop.install("toy-engine==3")
    next(shop.wheels.glob("toy_engine-1-*")).unlink()

    assert shop.culprits("--good", other)[0] == [("toy-engine", "2", "3")]


def test_without_a_baseline_it_asks_for_the_good_side(shop):
    ended = shop.llmperf("bisect", "--llmperf-baselines=elsewhere")

    assert ended.returncode == 2
    assert re.search(r"no baseline of these tests in .*elsewhere.*--good", ended.stderr)


@slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_changes_nothing_and_the_search_resumes(shop, ending):
    shop.history("toy-engine", 0, 0, 0, 1, 1)
    bump(shop, ["toy-engine==1"], ["toy-engine==5"])
    shop.commit("Record")
    frozen = shop.freeze()
    keywords = {"cwd": shop.path, "env": shop.environment, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(shop.command("bisect"), preexec_fn=heed_ctrl_c, **keywords) as process:
        next(line for line in process.stderr if "trying toy-engine 4" in line)
        while not (children := psutil.Process(process.pid).children()):
            assert process.poll() is None
        process.send_signal(ending)
        assert process.stderr.read().endswith("llmperf: interrupted\n")
    assert process.returncode == 130
    wait_for(lambda: not any(is_running(child.pid) for child in children))
    assert (shop.freeze(), shop.git("status", "--short")) == (frozen, "")
    assert not list(Path(shop.environment["XDG_CACHE_HOME"]).glob("pytest-llmperf/bisect/running/*"))

    ended = shop.llmperf("bisect")

    assert "resuming an interrupted search" in ended.stderr
    assert "the good side" not in ended.stderr
    assert "trying toy-engine 3" not in ended.stderr
    assert ended.json["culprits"] == [{"package": "toy-engine", "last_good": "3", "first_bad": "4"}]
