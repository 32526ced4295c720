"""Servers that we start, and servers under load. Times are real here, so none is judged."""

import signal
import socket
import sys
import time
from contextlib import closing

import psutil
import pytest

from pytest_llmperf import InputError, InvalidMeasurementError
from pytest_llmperf.backends.engines.openai.prompts import Prompts
from pytest_llmperf.backends.pool import Pool
from pytest_llmperf.backends.protocol import Request
from pytest_llmperf.explain import serving, settings
from pytest_llmperf.measure.deadline import Deadline
from pytest_llmperf.measure.kinds.load import LoadKind
from pytest_llmperf.measure.load import plan
from pytest_llmperf.measure.model_subject import ModelSubject
from pytest_llmperf.measure.trials import TrialPlan
from pytest_llmperf.records import privacy
from pytest_llmperf.records.metrics import summarize
from pytest_llmperf.records.model_spec import ModelSpec
from pytest_llmperf.records.workload import Workload
from support import paced_server, servers
from support.project import QUICK
from support.timing import take_turns

COMMAND = (sys.executable, paced_server.__file__, "--port", "{port}")


@pytest.fixture
def pool():
    yield (pool := Pool(print))
    pool.end_session()


def serve(pool, *flags, command=COMMAND, ready_s=60, **options):
    return pool.engine(pool.serve(ModelSpec("m", "openai", options=options), (*command, *flags), ready_s))


def under_load(engine, users=4, requests=20, count_memory=False, **workload):
    subject = ModelSubject("m", engine, Workload.from_keywords({"prompt_tokens": 8, "new_tokens": 4, **workload}))
    (level,) = plan.parse(users, None, requests, None, None, None)
    return take_turns(LoadKind([subject], 0, TrialPlan(Deadline(60), same_answers=False), level), 1, count_memory)


def connect(server):
    return closing(Pool(print).load(ModelSpec("m", "openai", options={"base_url": server.url})).engine)


def test_a_server_that_lists_its_model_while_it_loads_is_waited_for(pool):
    assert under_load(serve(pool, "--loading", "5")).processes[0].under_load.tokens == 80


def test_fewer_slots_are_named_by_the_command_and_by_the_servers_metrics(pool):
    old, new = (under_load(serve(pool, "--parallel", slots)) for slots in "41")
    assert list(settings.changes(old, new)) == ["command: --parallel 4 -> 1"]
    assert any(cause.startswith("queueing in the server: 0.") for cause in serving.changes(old, new, ["ttft_s"]))
    assert (new.setup.server, new.processes[0].under_load.tokens) == ("started", 80)


@pytest.mark.slow
def test_memory_is_that_of_the_servers_tree(pool):
    behind_a_shell = ("sh", "-c", '"$@"; exit', "-", *COMMAND)
    engine = serve(pool, "--keep", "30000000", "--first", "0.005", command=behind_a_shell)
    before = engine.processes()
    found = summarize(under_load(engine, users=2, requests=4, count_memory=True, new_tokens=1))
    assert found["kept_bytes"] == pytest.approx(30e6, rel=0.05)
    assert 100e6 < found["peak_memory_bytes"] < 150e6
    pool.end_session()
    assert len(before) == 2
    assert not [each for each in before if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]


def test_each_kind_of_failure_counts_and_each_request_has_its_own_tag():
    whole = [*[servers.chunk(content="a")] * 4, servers.chunk("length"), servers.usage(4, prompt=20)]
    answers = [[429], [whole[0], servers.CUT], [whole[0], servers.chunk("stop")], [{"error": "no"}], *[whole] * 6]

    def script(request):
        time.sleep(0.02)
        return answers[len(server.requests) % 10] if len(server.requests) > 4 else whole

    with servers.scripted(script) as server, connect(server) as engine:
        run = under_load(engine, users=1).processes[0].under_load
    assert run.failed == {"HTTP 429": 2, "stream_cut": 2, "short_output": 2, "server_error": 2}
    assert len({request["prompt"] for request in server.requests}) == len(server.requests)


def test_a_warm_prefix_is_shared_and_what_answers_report_is_kept():
    timings = {"prompt_ms": 12.0, "cache_n": 6, "draft_n": 4, "draft_n_accepted": 3}
    answer = [*[servers.chunk(content="a")] * 4, {**servers.usage(4, prompt=24), "timings": timings}, servers.DONE]
    with servers.scripted(lambda _: (time.sleep(0.02), answer)[1]) as server, connect(server) as engine:
        signs = under_load(engine, cached_tokens=6).processes[0].signs
    words = [request["prompt"].split() for request in server.requests[-20:]]
    assert (len({tuple(each[:10]) for each in words}), len({tuple(each[:14]) for each in words})) == (1, 20)
    assert (signs["prefill_s"], signs["cached_share"], signs["accepted_share"]) == (0.012, 0.25, 0.75)


def test_a_client_that_cannot_keep_up_is_invalid(pool, monkeypatch):
    monkeypatch.setattr(time, "thread_time", time.perf_counter)
    with pytest.raises(InvalidMeasurementError, match="kept a whole core busy"):
        under_load(serve(pool))


@pytest.mark.parametrize("requests", ["0", "2", "15"])
def test_a_server_that_dies_gives_the_end_of_its_log_without_its_key(pool, requests):
    with pytest.raises(
        InvalidMeasurementError, match=r"(?s)exited with code 3.*api_key='<\.\.\.>'.*out of memory"
    ) as caught:
        under_load(serve(pool, "--die-after", requests, "--api-key", "hunter2"))
    assert caught.value.reason == "server_died"


def test_the_end_of_a_log_holds_no_prompt():
    prompts = Prompts()
    prompts.encode("Another one")
    chat = prompts.decode(prompts.encode([{"role": "user", "content": "My name is Ada.\nI owe 12 pounds."}]))
    prompts.new_tag()
    log = [f"request: {chat}"[:-20], *chat[0]["content"].splitlines(), "got Another one", "out of memory"]
    assert prompts.left_out_of("\n".join(log)).splitlines() == [
        "request: [{'role': 'user', 'content': '<...>",
        "<...>",
        "<...>",
        "got <...>",
        "out of memory",
    ]


DIES_IN_ITS_ANSWER = """
import json, socket, sys, time
from http.server import BaseHTTPRequestHandler, HTTPServer

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.do_GET()
        if "messages" in request:
            self.connection.shutdown(socket.SHUT_RDWR)
            time.sleep(0.02)
            sys.exit("Cannot answer " + request["messages"][-1]["content"][5:30] + " now")

HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


def test_a_server_that_dies_before_its_first_chunk_shows_no_part_of_a_later_message(pool):
    engine = serve(pool, command=(sys.executable, "-c", DIES_IN_ITS_ANSWER, "{port}"))
    chat = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "I am Ada Lovelace and I owe money."},
    ]
    with pytest.raises(InvalidMeasurementError, match=r"(?s)exited with code 1.*Cannot answer ?<\.\.\.> ?now"):
        engine.generate(Request([engine.tokenize(chat)], 4, {}), lambda _: None)


def test_a_key_within_one_word_of_the_command_is_not_shown(pool):
    with pytest.raises(InvalidMeasurementError, match=r"\| --api-key <\.\.\.> --port"):
        serve(pool, command=("sh", "-c", "echo --api-key 'hunter2' --port {port}"))
    with pytest.raises(InputError, match=r"Cannot run no-such-server \("):
        serve(pool, command=("no-such-server --api-key hunter2 --port {port}",))


def test_a_server_that_never_gets_ready_is_ended(pool):
    with pytest.raises(InvalidMeasurementError, match=r"(?s)not ready after 1 s.*still loading") as caught:
        serve(pool, command=("sh", "-c", "echo still loading $$; sleep 600", "{port}"), ready_s=1)
    assert not psutil.pid_exists(int(str(caught.value).split()[-1]))


def test_bad_commands_are_refused(pool):
    with pytest.raises(InputError, match="Cannot run no-such-server"):
        serve(pool, command=("no-such-server", "{port}"))
    with pytest.raises(InputError, match=r"Put \{port\} in the command"):
        serve(pool, command=("true",))


def test_a_server_on_a_fixed_port_takes_it_over_from_our_last_one(pool):
    with socket.create_server(("127.0.0.1", 0)) as held:
        port = str(held.getsockname()[1])
    url = f"http://127.0.0.1:{port}/v1"
    first, second = (serve(pool, "--port", port, "--gap", gap, base_url=url) for gap in ("0.001", "0.002"))
    assert (len(first.processes()), len(second.processes())) == (0, 1)


def test_a_command_is_shown_without_its_secrets(tmp_path):
    (model := tmp_path / "chat.Q8_0.gguf").touch()
    command = f"/usr/bin/env HF_TOKEN=hf_a HOST=127.0.0.1:{{port}} llama -m {model} -c 4096 --api-key 1234"
    shown, _ = privacy.of_command(
        [*command.split(), "--hf-token=b", "-fa", "on", "--alias", "acme", "-H", "Authorization: Bearer c"]
    )
    assert " ".join(shown).replace(privacy.digest("llama"), "llama").replace(privacy.digest("acme"), "#") == (
        "env HF_TOKEN=*** HOST=127.0.0.1:{port} llama -m chat.Q8_0.gguf -c 4096 --api-key *** --hf-token=*** -fa on "
        "--alias # -H ***"
    )


SERVED = f"""
    import psutil

    @pytest.fixture(scope="session")
    def server(llmperf_models):
        flags = ["--api-key", "hunter2", *os.environ.get("FLAGS", "").split()]
        return llmperf_models.serve([*{COMMAND}, *flags], model="m")

    def test_chat(llmperf, server):
        with open(os.environ["LOG"], "a") as log:
            print(*(each.pid for each in psutil.Process().children() if "--port" in each.cmdline()), file=log)
        if "HANG" in os.environ:
            os.kill(os.getpid(), 9)
        llmperf.measure(server, prompt_tokens=8, new_tokens=4)
"""


@pytest.fixture
def project(project, monkeypatch):
    monkeypatch.setenv("LOG", str(project.path / "servers.log"))
    project.configure(injected=False)
    project.write(SERVED)
    return project


def started(project):
    return [int(pid) for pid in (project.path / "servers.log").read_text().split()]


def is_gone(pid):
    for _ in range(200):
        if not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
            return True
        time.sleep(0.05)
    return False


@pytest.mark.slow
def test_each_process_and_each_side_of_a_pair_has_a_server_of_its_own(project):
    result = project.update(*QUICK)
    result.assert_outcomes(passed=1)
    (baseline,) = project.baselines().values()
    assert baseline["summary"]["load_s"] > 0 < baseline["summary"]["peak_memory_bytes"]
    assert baseline["setup"]["settings"]["command"] == "python paced_server.py --port {port} --api-key ***"
    assert baseline["source"]["outside"]["server/Python's packages"] == "the test's own"
    assert "hunter2" not in result.stdout.str() + str(project.files())
    project.commit()

    project.check("--llmperf-against=baseline", *QUICK, "--llmperf-processes=2").assert_outcomes(passed=1)

    assert project.entries[0]["paired"]["pairs"] == 2
    assert len(set(started(project))) == len(started(project)) >= 3
    assert all(map(is_gone, started(project)))

    result = project.check(FLAGS="--die-after 1")  # The first request only sees that it is ready.
    result.stdout.fnmatch_lines(["E*invalid (server_died): The server exited with code 3.*", "E*| out of memory"])


def test_a_server_does_not_outlive_a_killed_pytest(project):
    assert project.check("--llmperf-in-process", HANG=1).ret == -signal.SIGKILL
    assert is_gone(*started(project))


@pytest.mark.parametrize("call", ["measure(server, trials=3, ", "under_load(server, users=2, requests=6, "])
def test_a_server_that_caches_images_by_hash_encodes_each_anew(project, call):
    project.configure(injected=False)
    project.write(f"""
        def test_image(llmperf, llmperf_models):
            command = [{sys.executable!r}, {paced_server.__file__!r}, "--port={{port}}", "--encode=0.1", "--first=0"]
            server = llmperf_models.serve(command, model="m")
            result = llmperf.{call}images=[(64, 48), (32, 32)], new_tokens=2)
            assert min(each.ttft_s for each in result.trials) > 0.19  # It sleeps, so no machine can be faster.
    """)
    project.check(*QUICK).assert_outcomes(passed=1)
