"""How the two sides of a pair share the machine."""

import re
import socket
from itertools import groupby

import pytest

LOGGED = """
    import time
    def logged():
        with open("turns", "a") as file:
            file.write("o" if "OLD" in os.environ else "n")
        time.sleep(float(os.environ.get("OLD", 0)))
        return stream()
"""


def ab(project, *flags, old="cmd:env OLD=0", pairs=1):
    result = project.llmperf("ab", f"--old={old}", "--json=run.json", f"--processes={pairs}", *flags)
    log = project.path / "turns"
    return result, log.read_text() if log.exists() else ""


def test_the_sides_take_turns_in_random_order(project):
    project.write(f"{LOGGED}\n    def test_chat(llmperf): llmperf.measure(logged, trials=40, warmup=0)")
    _, turns = ab(project)
    assert set(re.findall("..", turns[2:82])) == {"on", "no"}
    assert [trial["turn"] for trial in project.entries[0]["measurement"]["processes"][0]["trials"]] == list(range(40))


@pytest.mark.slow
def test_no_time_out_counts_the_wait(project):
    project.write(f"""{LOGGED}
    @pytest.mark.timeout(0 if "OLD" in os.environ else 2, method=os.environ["METHOD"])
    def test_chat(llmperf):
        llmperf.measure(logged, trials=3, warmup=0)
    """)
    for method in ("signal", "thread"):
        result = project.llmperf("ab", "--old=cmd:env OLD=0.5", "--processes=1", "-p", "timeout", METHOD=method)
        assert result.ret == 0
        result.stderr.no_fnmatch_line("*may disturb each other*")


@pytest.mark.parametrize(
    "fixture",
    [
        pytest.param("socket.create_server(ADDRESS)", id="a port that is taken"),
        pytest.param("quietly(socket.create_server, ADDRESS)", id="a server that gives up without a word"),
        pytest.param("threading.Thread(target=spin, daemon=True).start()", id="a thread that spins"),
    ],
)
@pytest.mark.slow
def test_sides_that_disturb_each_other_alternate_as_whole_processes(project, fixture):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    project.write(f"""{LOGGED}
    import contextlib, socket, threading
    ADDRESS = {address}
    def quietly(function, argument):
        with contextlib.suppress(OSError):
            return function(argument)
    def spin():
        while True:
            sum(range(100))
    @pytest.fixture
    def server():
        return {fixture}
    def test_chat(llmperf, server):
        llmperf.measure(logged, trials=8, warmup=0)
    """)
    result, turns = ab(project)
    assert result.ret == 0
    assert [side for side, run in groupby(turns) if len(list(run)) > 8][-2:] == ["o", "n"]
    assert "turn" not in project.entries[0]["measurement"]["processes"][0]["trials"][0]


def test_a_command_with_no_stdin_is_told_to_pass_it_on(project):
    project.write()
    result, _ = ab(project, old="""cmd:sh -c 'exec "$@" </dev/null' sh""")
    assert result.ret == 2
    result.stderr.fnmatch_lines(["*does not pass on stdin*For `docker run`, add -i."])


def test_a_side_of_another_release_is_refused(project):
    project.write()
    result, _ = ab(project, old="cmd:sh -c 'echo llmperf-99:{}' sh")
    assert result.ret == 2
    result.stderr.fnmatch_lines(["*another release of pytest-llmperf. Install the same one on both."])
