"""Workers that are alive together, with room for one, for two and for many."""

import json
import os
import signal
import socket
import subprocess
import sys
from itertools import groupby
from types import SimpleNamespace

import psutil
import pytest

from support import gpus, paced_backend, room
from support.processes import heed_ctrl_c, is_running, wait_for

TEST = """
    import app, signal, socket, time
    from pathlib import Path
    from support import room

    NOTES = Path(os.environ["NOTES"])

    @pytest.fixture(scope="session")
    def gap_s():
        room.load()
        {set_up}
        yield lambda: {gap_s}
        (NOTES / f"{{os.getpid()}}.torn_down").touch()

    {marker}
    def test_chat(llmperf, gap_s):
        llmperf.measure(lambda: stream(gap_s=gap_s()))
        {then}
"""
ROOMS = [pytest.param(1, marks=pytest.mark.slow), pytest.param(2, marks=pytest.mark.slow), 20]


@pytest.fixture
def crew(project, tmp_path_factory):
    """`record()` takes three workers. `check()` is on other hardware, so only both sides can judge it."""
    notes, variables = tmp_path_factory.mktemp("cache"), {}

    def write(space, set_up="pass", gap_s="app.GAP_S", marker="", then="pass"):
        variables.update(room.use(project, notes, space))
        (project.path / "app.py").write_text("GAP_S = 0.02")
        project.write(TEST.format(set_up=set_up, gap_s=gap_s, marker=marker, then=then))

    def record(**more):
        result = project.update("--llmperf-machine=there", processes=3, **variables, **more)
        project.commit()
        return result

    def check(gap_s, **more):
        (notes / "loads").unlink()
        (project.path / "app.py").write_text(f"GAP_S = {gap_s}  # Changed.")
        return project.check("--llmperf-processes=2", **variables, **more)

    return SimpleNamespace(notes=notes, variables=variables, write=write, record=record, check=check)


def baseline(project):
    (found,) = project.baselines().values()
    return found


def took_turns(project):
    return "turn" in project.entries[0]["measurement"]["processes"][0]["trials"][0]


@pytest.mark.slow
@pytest.mark.parametrize("space", [1, 2, 20])
def test_as_many_are_alive_as_fit(project, crew, space):
    crew.write(space)
    crew.record().assert_outcomes(passed=1)
    assert (room.most_alive(crew.notes), len(room.pids(crew.notes))) == (min(space, 3), 3)
    assert (len(baseline(project)["processes"]), "exclusive" in baseline(project)) == (3, False)

    crew.check(0.03).assert_outcomes(failed=1)
    assert (room.most_alive(crew.notes), took_turns(project)) == (min(space, 4), space > 1)
    assert (project.verdicts, project.entries[0]["paired"]["pairs"]) == (["regressed"], 2)


@pytest.mark.slow
@pytest.mark.parametrize("space", ROOMS)
@pytest.mark.parametrize("shared", ["port", "file"])
def test_workers_that_share_a_port_or_a_file_run_one_at_a_time(project, crew, space, shared):
    if shared == "port":
        with socket.create_server(("127.0.0.1", 0)) as free:
            crew.write(space, f"server = socket.create_server({free.getsockname()})")
    else:
        crew.write(space, "(NOTES / 'gap').write_text(str(app.GAP_S))", "float((NOTES / 'gap').read_text())")
    crew.record().assert_outcomes(passed=1)
    assert (len(baseline(project)["processes"]), baseline(project).get("exclusive", False)) == (3, space > 1)

    result = crew.check(0.04)
    result.assert_outcomes(failed=1)
    result.stdout.no_fnmatch_line("*may disturb each other*")
    assert (project.verdicts, room.most_alive(crew.notes), took_turns(project)) == (["regressed"], 1, False)


@pytest.mark.slow
@pytest.mark.parametrize("space", ROOMS)
def test_a_model_that_fits_only_once_although_memory_seems_free(project, crew, space):
    crew.write(space, "assert len(room._alive()) == 1, 'out of memory'")
    crew.record().assert_outcomes(passed=1)
    crew.check(0.02).assert_outcomes(passed=1)
    assert (project.verdicts, room.most_alive(crew.notes)) == (["pass"], 1)


@pytest.mark.parametrize("space", ROOMS)
def test_a_worker_that_dies_is_a_result_only_when_it_is_alone(project, crew, space):
    dies = "os.kill(os.getpid(), signal.SIGKILL) if len(room._alive()) >= int(os.environ['FATAL']) else app.GAP_S"
    crew.write(space, gap_s=dies)
    result = crew.record(FATAL=1)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["The measuring process was killed by SIGKILL*"])
    assert project.files() == {}

    crew.record(FATAL=2).assert_outcomes(passed=1)
    assert len(baseline(project)["processes"]) == 3


@pytest.mark.parametrize("space", ROOMS)
def test_ctrl_c_tears_every_worker_down_and_records_nothing(project, crew, space):
    crew.write(space, then="(NOTES / 'hanging').touch(); time.sleep(120)")
    parent = subprocess.Popen(
        [sys.executable, "-m", "pytest", "--llmperf-update", "--llmperf-processes=3"],
        env=os.environ | {name: str(value) for name, value in crew.variables.items()},
        preexec_fn=heed_ctrl_c,
    )
    wait_for((crew.notes / "hanging").exists)
    everyone = [each.pid for each in psutil.Process(parent.pid).children(recursive=True)]
    parent.send_signal(signal.SIGINT)

    assert parent.wait(60) == pytest.ExitCode.INTERRUPTED
    assert (list(filter(is_running, everyone)), project.files()) == ([], {})
    torn_down = sorted(int(each.stem) for each in crew.notes.glob("*.torn_down"))
    assert (torn_down, len(torn_down)) == (sorted(room.pids(crew.notes)), min(space, 3))


def test_the_marker_asks_for_room_for_one_and_overrules_the_baseline(project, crew):
    crew.write(20, marker="@pytest.mark.llmperf(exclusive=True)")
    crew.record().assert_outcomes(passed=1)
    assert (room.most_alive(crew.notes), "exclusive" in baseline(project)) == (1, False)

    ((path, recorded),) = project.baselines().items()
    path.write_text(json.dumps(recorded | {"exclusive": True}))
    crew.write(20, marker="@pytest.mark.llmperf(exclusive=False)")
    crew.record().assert_outcomes(passed=1)
    assert room.most_alive(crew.notes) == 3

    crew.write(20, marker="@pytest.mark.llmperf(exclusive='yes')")
    crew.record().stdout.fnmatch_lines(["exclusive must be True or False, not 'yes'."])


def test_tests_that_share_a_server_find_that_out_once(project):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    project.write(f"""
        import socket
        @pytest.fixture(scope="session")
        def server():
            with socket.create_server({address}):
                yield
        @pytest.mark.parametrize("number", range(4))
        def test_chat(llmperf, server, number):
            llmperf.measure(stream)
    """)
    result = project.update()
    result.assert_outcomes(passed=4)
    assert result.stdout.str().count("may disturb each other") == 1


def test_no_two_workers_are_timed_at_once_and_a_recording_times_each_as_a_lone_one(project):
    """The first token comes later after another worker's turn, and a lone check would gain by that."""
    project.write("""
        import time
        def after_whom():
            with open("calls.log", "a") as log:
                print(os.getpid(), file=log, flush=True)
                time.sleep(0.005)
                print(os.getpid(), file=log)
            return stream()
        def test_chat(llmperf):
            llmperf.measure(after_whom, trials=4, warmup=1)
    """)
    project.update(processes=3).assert_outcomes(passed=1)
    calls = (project.path / "calls.log").read_text().split()
    assert calls[::2] == calls[1::2]
    runs = [len(list(run)) for _, run in groupby(calls[::2])]
    assert sum(count >= 5 for count in runs) == 3


def test_a_start_is_timed_only_in_workers_that_had_the_machine_to_themselves(project):
    paced_backend.install(project)
    project.write("""
        @pytest.mark.llmperf(model="one", backend="paced", trials=1)
        def test_plain(llmperf):
            llmperf.measure()
        @pytest.mark.llmperf(model="two", backend="paced", trials=1, tolerance={"load_s": "10%"})
        def test_gated(llmperf):
            llmperf.measure()
    """)
    project.update(processes=3).assert_outcomes(passed=2)
    loads = [["load_s" in each for each in entry["measurement"]["processes"]] for entry in project.entries]
    assert loads == [[True, False, False], [True, True, True]]


def test_spare_workers_import_the_engine_unless_the_test_has_set_a_variable_for_it(project, tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    (site / "jax.py").write_text("import os\nMODE = os.environ.get('JAX_MODE')")
    project.configure(addopts="-p support.room")
    project.write("""
        import sys
        def test_chat(llmperf):
            os.environ.update({"JAX_MODE": "fast"} if "SET" in os.environ else {})
            was_imported = "jax" in sys.modules
            import jax
            assert jax.MODE == os.environ.get("JAX_MODE")
            print(was_imported, file=open("imported.log", "a"))
            llmperf.measure(stream)
    """)
    variables = {"ROOM": 20, "NOTES": site, "PYTHONPATH": f"{site}:{os.environ['PYTHONPATH']}"}
    project.update(processes=3, **variables).assert_outcomes(passed=1)
    project.update(processes=3, SET=1, **variables).assert_outcomes(passed=1)
    assert (project.path / "imported.log").read_text().split() == ["False", "True", "True", *["False"] * 3]


def test_no_sibling_is_taken_for_another_user_of_the_gpu(project):
    variables = gpus.use(project, count=1)
    project.configure(addopts="-p support.gpus", injected=False)
    project.pytester.makeconftest("""
        import os, psutil
        from pytest_llmperf.machine import nvml
        strangers = {int(each) for each in os.environ["STRANGERS"].split()}
        nvml.compute_pids = lambda _: {each.pid for each in psutil.Process().parent().children()} | strangers
    """)
    project.write("""
        @pytest.mark.llmperf(model="m", backend="simulated", trials=3)
        def test_chat(llmperf):
            llmperf.measure()
    """)
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as stranger:
        for strangers in ([], [stranger.pid]):
            project.update(processes=3, STRANGERS=" ".join(map(str, strangers)), **variables)
            processes = project.entries[0]["measurement"]["processes"]
            assert [each["health"]["gpu_users"] for each in processes] == [len(strangers)] * 3
        stranger.communicate(b"\n")


@pytest.mark.parametrize(("first_call", "warmups"), [(1, [1, 0, 0]), (2, [1, 1, 1])])
def test_an_expensive_call_that_starts_warm_is_warmed_up_only_in_the_first_worker(project, first_call, warmups):
    project.write(f"""
        def test_chat(llmperf):
            factors = iter([{first_call}])
            llmperf.measure(lambda: stream(gap_s=0.1 * next(factors, 1)))
    """)
    project.update(processes=3)
    assert [each.get("warmups", 0) for each in baseline(project)["processes"]] == warmups


@pytest.mark.slow
@pytest.mark.parametrize(("later_s", "new_workers"), [(0.002, 2), (0.02, 3)])
def test_a_first_token_that_is_late_after_a_turn_is_no_shared_slowdown(project, later_s, new_workers):
    """Both sides start at once. Only if they look much slower than the baseline must a lone worker tell."""
    project.write(f"""
        def test_chat(llmperf, request):
            in_turns = request.config.pluginmanager.get_plugin("llmperf-worker").job.is_paired
            llmperf.measure(lambda: stream(first_s=0.018 + {later_s} * in_turns, gap_s=0.001))
    """)
    project.update(processes=5)
    project.commit()
    project.check("--llmperf-against=baseline", "--llmperf-processes=2")
    assert (project.verdicts, project.workers) == (["pass"], new_workers)
