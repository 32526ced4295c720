"""Each reason code that has been released, from a case that gives it. Add to these lists, and never take from them."""

import json
import time
from itertools import pairwise
from pathlib import Path

import pytest

from pytest_llmperf.cli import main
from pytest_llmperf.report.explanation import explain
from pytest_llmperf.store import run_file
from support import paced_backend
from support.servers import CUT, DONE, chunk, refusing, scripted, usage

DRIFT = Path(__file__).parents[1] / "data/traces/cpu-drift.jsonl"
GIB = 2**30


def process(slower=1.0, *, probe=1.0, queued=0.0, depths=(None,) * 10, **fields):
    waits = [round(20_000 * slower)] * 16
    counters = {"probe_us": round(5000 * probe), "cpu_us": 16 * 20_000, "queued_us": round(queued * sum(waits))}
    return {"trials": [{"waits_us": waits, "depth": depth, **counters} for depth in depths], **fields}


def side(*slower, **fields):
    """A process for each factor. Keywords that a measurement has go to it, and the rest to each process."""
    own = {name: fields.pop(name) for name in ("declared", "answers") if name in fields}
    return {"processes": [process(each, **fields) for each in slower or [1] * 5], **own}


def memory(gib, source="cuda"):
    return side(memory={"peak_bytes": gib * GIB, "source": source})


def answering(numbers):
    return side(answers={"numbers": numbers, "gated": True})


def drifting(*numbers):
    rows = [json.loads(line) for line in DRIFT.read_text().splitlines()]
    names, processes = list(dict.fromkeys(row["process"] for row in rows)), []
    for number in numbers:
        trials = []
        for row in (row for row in rows if row["process"] == names[number]):
            times = [0, *(round(each * 1e6) for each in row["token_times_s"])]
            waits = [later - earlier for earlier, later in pairwise(times)]
            trials.append({"waits_us": waits, "probe_us": round(row["host_probe_s"] * 1e6)})
        processes.append({"trials": trials})
    return {"processes": processes, "machine": {"cpu": "Xeon", "cores": 2}}


def under_load(failed):
    summary = {"requests": 100, "seconds": 10, "failed": {"HTTP 500": failed}, "latency_s": 0.1}
    run = {"under_load": summary, "trials": [{"waits_us": [100_000], "under_load": summary}]}
    return {"kind": "load", "processes": [run] * 3}


SLOW = (2, 2, 2)
BY_REASON = {
    "within_tolerance": ("pass", side(), side()),
    "slower": ("regressed", side(), side(*SLOW)),
    "more_memory": ("regressed", memory(1), memory(2)),
    "more_cpu": ("regressed", side(idle_cores=0.0), side(idle_cores=1.0)),
    "more_errors": ("regressed", under_load(0), under_load(10)),
    "out_of_memory": ("regressed", side(depths=(0, 1000, 2000)), side(depths=(0, 1000), out_of_memory_at=2000)),
    "answers_changed": ("regressed", answering([0.6, 0.8]), answering([0.8, 0.6])),
    "output_lost": ("regressed", answering([0.6, 0.8]), side(answers={"is_empty": True})),
    "faster": ("improved", side(), side(0.5, 0.5, 0.5)),
    "less_memory": ("improved", memory(2), memory(1)),
    "unconfirmed": ("inconclusive", side(), side(1.15)),
    "near_tolerance": ("inconclusive", side(), side(1.052, 1.052, 1.052)),
    "too_noisy": ("inconclusive", side(0.6, 0.8, 1, 1.3, 1.7), side(0.7, 1.1, 1.7)),
    "host_drifts": ("inconclusive", drifting(*range(39, 44)), drifting(14, 15, 16)),
    "machine_slower": ("inconclusive", side(), side(*SLOW, probe=2)),
    "machine_faster": ("inconclusive", side(), side(0.4, 0.4, 0.4, probe=0.4)),
    "cpu_contended": ("inconclusive", side(), side(*SLOW, queued=0.5)),
    "baseline_contended": ("inconclusive", side(*SLOW, queued=0.5), side(*SLOW)),
    "gpu_shared": ("inconclusive", side(), side(*SLOW, health={"gpu_users": 1})),
    "gpu_throttled": ("inconclusive", side(), side(*SLOW, health={"gpu_throttle": ["temperature"]})),
    "swapping": ("inconclusive", side(), side(*SLOW, health={"swapping": True})),
    "gpu_power_limited": ("inconclusive", side(health={"power_limit_w": 700}), side(2, health={"power_limit_w": 200})),
    "tracer_active": ("inconclusive", side(), side(*SLOW, health={"tracer": "coverage"})),
    "nothing_to_compare": ("inconclusive", side(depths=(0, 1000)), side(depths=(2000, 3000))),
    "no_baseline": ("new", side() | {"id": "another"}, side()),
    "declaration_changed": ("stale", side(declared={"new_tokens": 16}), side(declared={"new_tokens": 32})),
}
TOKENS = [chunk(content="x")] * 4
ANSWERS = {
    "short_output": [*TOKENS[:2], chunk("stop"), usage(2), DONE],
    "no_output": [chunk("length"), usage(4), DONE],
    "cache_hit": [*TOKENS, usage(4, prompt_tokens_details={"cached_tokens": 500}), DONE],
    "prompt_truncated": [*TOKENS, chunk("length"), usage(4, prompt=16), DONE],
    "bad_stream": [b'{"choices": [{"message": {"content": "all at once"}}]}'],
    "stream_cut": [*TOKENS[:2], CUT],
    "rate_limited": [429, b"slow down"],
    "unauthorized": [401, b"no"],
    "server_error": [503, b"loading"],
}


def compared(folder, old, new):
    paths = [folder / f"{name}.json" for name in ("old", "new", "verdicts")]
    for path, document in zip(paths, (old, new), strict=False):
        path.write_text(json.dumps({"format": 1, "id": "chat", **document}))
    main(["compare", str(paths[0]), str(paths[1]), f"--json={paths[2]}"])
    (entry,) = json.loads(paths[2].read_text())["tests"]
    return entry


def reasons(project):
    return [(entry["verdict"], entry["reason"]) for entry in project.entries]


@pytest.mark.parametrize("reason", BY_REASON)
def test_of_a_comparison(reason, tmp_path):
    verdict, old, new = BY_REASON[reason]
    entry = compared(tmp_path, old, new)
    assert (entry["verdict"], entry["reason"]) == (verdict, reason)


def test_a_run_file_with_a_reason_that_is_no_longer_given_still_opens(tmp_path):
    compared(tmp_path, side(), side(*SLOW))
    path = tmp_path / "verdicts.json"
    path.write_text(path.read_text().replace('"slower"', '"more_work"'))
    (outcome,) = run_file.read(path).tests
    assert (outcome.reason, outcome.metrics["ttft_s"].reason) == ("more_work", "more_work")
    assert explain(outcome, verbose=True).startswith("regressed")


def test_of_a_single_pair(tmp_path):
    path = tmp_path / "turns.jsonl"
    path.write_text(json.dumps({"test": "chat", "process": "a", "turn": 0, "token_times_s": [0.1, 0.2]}))
    main(["compare", str(path), str(path), f"--json={tmp_path / 'out.json'}"])
    (entry,) = json.loads((tmp_path / "out.json").read_text())["tests"]
    assert (entry["verdict"], entry["reason"]) == ("inconclusive", "one_pair")


def test_of_memory_that_was_counted_in_two_ways(tmp_path):
    entry = compared(tmp_path, memory(1), memory(2, "rss"))
    assert entry["metrics"]["peak_memory_bytes"]["reason"] == "unlike_sources"


def test_of_other_hardware(project):
    project.write()
    project.update("--llmperf-machine=there", processes=1)
    project.check("--llmperf-machine=here", "--llmperf-confirm=never")
    assert reasons(project) == [("inconclusive", "other_hardware")]
    project.update("--llmperf-machine=here", processes=1)
    assert reasons(project) == [("new", "other_hardware")]


def test_of_an_old_side_that_fails(project):
    project.write("""
        def test_chat(llmperf):
            assert "OLD" not in os.environ
            llmperf.measure(stream)
    """)
    project.check("--llmperf-against=cmd:env OLD=1")
    assert reasons(project) == [("inconclusive", "no_old_side")]


def test_of_a_server(project):
    def answer(request):
        if request["model"] == "server_timeout":
            time.sleep(10)
        return ANSWERS.get(request["model"], [DONE])

    names = [*ANSWERS, "server_timeout", "server_unreachable"]
    project.configure(injected=False)
    project.write(f"""
        @pytest.mark.parametrize("name", {names})
        def test_chat(llmperf, llmperf_models, name):
            url = os.environ["NOWHERE" if name == "server_unreachable" else "URL"]
            model = llmperf_models.load(name, backend="openai", options=dict(base_url=url))
            llmperf.measure(model, prompt_tokens=512, new_tokens=4)
    """)
    with scripted(answer) as server, refusing() as nowhere:
        project.check("--llmperf-timeout=5", URL=server.url, NOWHERE=nowhere)
    assert reasons(project) == [("invalid", name) for name in names]


def test_of_a_server_that_we_start(project):
    project.configure(injected=False)
    project.write("""
        import sys

        @pytest.mark.parametrize(("code", "ready_s"), [("exit(3)", 60), ("import time; time.sleep(60)", 0.1)])
        def test_chat(llmperf, llmperf_models, code, ready_s):
            llmperf.measure(llmperf_models.serve([sys.executable, "-c", code, "{port}"], model="m", ready_s=ready_s))
    """)
    project.check()
    assert reasons(project) == [("invalid", "server_died"), ("invalid", "server_not_ready")]


def test_of_a_client_that_cannot_keep_up(project):
    project.configure(injected=False)
    project.write("""
        import time

        def test_chat(llmperf, llmperf_models, monkeypatch):
            monkeypatch.setattr(time, "thread_time", time.perf_counter)
            model = llmperf_models.load("m", backend="openai", options=dict(base_url=os.environ["URL"]))
            llmperf.under_load(model, users=2, requests=4, prompt_tokens=8, new_tokens=4)
    """)
    with scripted(lambda _: [*TOKENS, chunk("length"), usage(4), DONE]) as server:
        project.check(URL=server.url)
    assert reasons(project) == [("invalid", "client_bound")]


def test_of_weights_that_stay_on_the_cpu(project):
    paced_backend.install(project)
    project.write("""
        from pytest_llmperf.backends import Setup
        from support.paced_backend import PacedEngine

        PacedEngine.describe = lambda _: Setup("paced", weight_bytes={"cpu": 1})

        @pytest.mark.llmperf(model="steady", backend="paced", device="mps")
        def test_chat(llmperf):
            llmperf.measure()
    """)
    project.check()
    assert reasons(project) == [("invalid", "cpu_fallback")]


def test_of_a_workload_that_differs_between_processes(project):
    project.write("def test_chat(llmperf): llmperf.measure(stream, prompt_tokens=os.getpid())")
    project.update()
    assert reasons(project) == [("invalid", "unstable_workload")]


def test_of_a_package_that_is_installed_between_processes(project):
    project.write("""
        from pathlib import Path

        @pytest.mark.llmperf(exclusive=True)
        def test_chat(llmperf):
            llmperf.measure(stream)
            Path("late-1.0.dist-info").mkdir(exist_ok=True)
            Path("late-1.0.dist-info/METADATA").write_text("Metadata-Version: 2.1\\nName: late\\nVersion: 1.0\\n")
    """)
    project.update()
    assert reasons(project) == [("invalid", "environment_changed")]
