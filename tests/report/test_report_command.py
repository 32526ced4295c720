import html
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace
from sample_runs import BUMPED, HOSTILE, hostile, of_every_kind, on_prompts, outcome, paired, processes, run, under_load

from pytest_llmperf.cli import main
from pytest_llmperf.machine.packages import digest
from pytest_llmperf.report.lines import printable
from pytest_llmperf.store import run_file
from pytest_llmperf.store.baseline_folder import Store
from pytest_llmperf.store.last_runs import LastRuns
from support.records import MACHINE, PACKAGES, baseline

RELEASES = Path(__file__).parents[1] / "data" / "releases"
EARLIER = "2026-03-01T09:30:00+00:00"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)


def saved(*runs):
    paths = [f"run{index}.json" for index in range(len(runs))]
    for path, each in zip(paths, runs, strict=True):
        run_file.write(Path(path), each)
    return paths


def page(*arguments):
    """Its words, without the markup."""
    assert main(["report", *arguments, "--html=page.html"]) == 0
    body = Path("page.html").read_text("utf-8").partition("<body>")[2]
    return html.unescape(" ".join(re.sub("<[^>]*>", " ", body).split()))


def commit(day):
    time = f"2026-02-{day:02}T12:00:00Z"
    who = ["-c", "user.name=A", "-c", "user.email=a@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "--all"], [*who, "commit", "--message=Record"]):
        subprocess.run(
            ["git", *command], check=True, capture_output=True, env=os.environ | {"GIT_COMMITTER_DATE": time}
        )


def test_a_real_bump():
    old, new = (str(RELEASES / f"transformers-{version}.jsonl") for version in ("4.53.3", "4.54.1"))
    main(["compare", old, new, "--json=run.json"])
    assert "regressed long_fp32 First token 86% slower baseline 229 ms now 427 ms" in page("run.json")


def test_a_curve_that_is_slower_only_at_depth_is_shown_by_that_stretch(capsys):
    for name, factor in (("old", 1), ("new", 1.5)):
        rows = (f"{depth},128,{50 / (factor if depth >= 32_000 else 1)}" for depth in range(0, 40_000, 128))
        Path(f"{name}.csv").write_text("\n".join(["depth,new_tokens,tokens_per_second", *rows]))
    assert main(["compare", "old.csv", "new.csv", "--json=run.json"]) == 1
    assert "33.3 tokens/s (50% slower from depth 32,000)" in capsys.readouterr().out
    words = page("run.json", "--markdown=run.md")
    assert "Decode 50% slower from depth 32,000 baseline 50.0 tokens/s now 33.3 tokens/s" in words
    assert "same" not in words
    assert "**33.3 tokens/s (50% slower from depth 32,000)**" in Path("run.md").read_text("utf-8")


def test_the_page_shows_each_kind_of_outcome():
    expected = [
        "4 of 12 measurements regressed",
        "cause attention: fused kernel -> math fallback",
        "transformers 4.53.3 → 4.54.1",
        "stall: 160 ms before token 30",
        "Wait for each later chunk",
        "cliff: 1.6 times the time, at 65,536",
        "out of memory, at 110,000",
        "retrieve 21.0 ms 62.0 ms 195% slower",
        "compiled 101 ms 1% slower, within noise 4-bit 148 ms 50% slower",
        "The answer came from a cache.",
    ]
    words = page(*saved(of_every_kind()))
    assert [each for each in expected if each not in words] == []


def test_the_page_shows_commits_pairs_prompts_and_load():
    expected = [
        "commit 1a1a1a1a → 5e5e5e5e in pairs against git:main",
        "compared 3 pairs against git:main",
        "files app.py next git diff 1a1a1a1a -- app.py",
        "Each pair: a line joins",
        "First token in ms, by prompt",
        "#20, 200 characters: 21",
        "#20, 200 characters: 27",
        "The highest load that meets the SLO: 4 users.",
        "8 users 13.3 requests/s 6.60 requests/s 102% slower",
        "Latency in ms, by percentile",
    ]
    words = page(*saved(run(paired(), on_prompts(), under_load(4), under_load(8))))
    assert [each for each in expected if each not in words] == []


def test_shards_show_as_one_run_and_merge_without_loss():
    other = replace(MACHINE, gpu="A100")
    shards = [
        run(outcome("a", packages=PACKAGES), finished=EARLIER, packages=PACKAGES),
        run(outcome("b", first_us=200_000)),
        run(outcome("b", machine=other)),
    ]
    paths = saved(*shards, shards[0])
    words = page(*paths, "--json=merged.json")
    assert "1 of 3 measurements regressed" in words
    assert "b A100" in words
    assert "Trend" not in words
    merged = run_file.read(Path("merged.json"))
    assert merged == replace(
        shards[1],
        tests=tuple(shard.tests[0] for shard in shards),
        environments={digest(PACKAGES): PACKAGES, digest(BUMPED): BUMPED},
    )
    assert page("merged.json").count("regressed") == words.count("regressed")


def test_repeats_are_a_trend_in_the_order_of_time():
    paths = saved(run(outcome(first_us=200_000)), run(outcome(packages=PACKAGES), finished=EARLIER, packages=PACKAGES))
    words = page(*paths)
    assert "1 measurement regressed" in words
    assert re.search(r"run 1, 2026-03-01: (same|0\.\d% \w+) run 2, 2026-03-02: (9\d|10\d)% slower", words)
    assert "run 2, 2026-03-02 transformers 4.53.3 → 4.54.1" in words


def test_repeats_are_not_merged(capsys):
    paths = saved(run(outcome()), run(outcome(first_us=200_000)))
    assert main(["report", *paths, "--csv=out.csv", "--json=out.json"]) == 2
    assert "run0.json and run1.json both hold 'test_app.py::test_chat'" in capsys.readouterr().err
    assert not list(Path().glob("out.*"))


@pytest.mark.parametrize("reason", ["A safer kernel", *HOSTILE[:2], HOSTILE[4]])
def test_the_history_of_the_baselines_is_a_trend(tmp_path, monkeypatch, reason):
    root = tmp_path / "app"
    store = Store(root / "baselines")
    path = store.save(baseline(), PACKAGES)
    commit(1)
    path.write_text("<<<<<<< ours\n")
    commit(2)
    slower = baseline(processes=processes(first_us=300_000), environment=digest(BUMPED))
    store.save(replace(slower, accepted=reason), BUMPED)
    next(store.unused_environments()).unlink()
    commit(3)
    LastRuns(root).add(run(outcome("an older run")))
    LastRuns(root).add(run(outcome()))
    monkeypatch.chdir(path.parent)
    words = page()
    assert "an older run" not in words
    assert re.search(
        r"[0-9a-f]{7,}, 2026-02-01: 100 ms [0-9a-f]{7,}, 2026-02-03: (29.|30.) ms run 1, 2026-03-02", words
    )
    assert f"transformers 4.53.3 → 4.54.1 accepted: {printable(reason)}" in words


def test_without_git_there_is_a_page_and_no_trend(tmp_path, monkeypatch):
    Store(tmp_path / "baselines").save(baseline(), PACKAGES)
    assert "Trend" not in page(*saved(run(outcome())))
    monkeypatch.setenv("PATH", "")
    assert "1 measurement passed" in page("run0.json")


@pytest.mark.parametrize("sample", [run(), hostile(HOSTILE[-1])], ids=["empty", "not-unicode"])
def test_every_format_is_written(sample):
    names = ["html", "markdown", "csv", "github-action-benchmark", "json"]
    assert main(["report", *saved(sample), *(f"--{name}=out/{name}" for name in names)]) == 0
    assert all(Path("out", name).read_text("utf-8") for name in names)
    assert run_file.read(Path("out/json")) == sample


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run0.json"], "Say what to write"),
        (["--html=a"], "Run `pytest --llmperf` first"),
        (["missing.json", "--html=a"], "missing.json: cannot be read"),
        ([str(RELEASES / "transformers-4.53.3.jsonl"), "--html=a"], "llmperf compare --json"),
        (["run0.json", "--csv=./run0.json"], "would overwrite"),
        (["run0.json", "--csv=a", "--html=a"], "which is also --html"),
        (["run0.json", "--html=a", "--baselines=nowhere"], "nowhere is not a folder"),
        (["run0.json", "--html=."], "cannot be written"),
    ],
)
def test_bad_input(arguments, message, capsys):
    saved(run(outcome()))
    assert main(["report", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_only_the_page_needs_the_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "jinja2", None)
    assert main(["report", *saved(run(outcome())), "--markdown=a"]) == 0
    assert main(["report", "run0.json", "--html=a"]) == 2
    assert 'pip install ".[report]"' in capsys.readouterr().err
