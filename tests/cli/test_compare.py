import json
import re
from pathlib import Path

import pytest

from pytest_llmperf.cli import main

RELEASES = Path(__file__).parents[1] / "data" / "releases"
LINE = '{"test": "chat", "process": "a", "prompt_tokens": 8, "token_times_s": [0.1, 0.2, 0.3]}'


@pytest.fixture
def compare(tmp_path):
    def run(old, new, *flags):
        code = main(["compare", str(old), str(new), f"--json={tmp_path / 'out.json'}", *flags])
        return code, json.loads((tmp_path / "out.json").read_text())["tests"] if code < 2 else None

    return run


def release(version):
    return RELEASES / f"transformers-{version}.jsonl"


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("4.52.4", "4.53.3", {"padded_batch": "regressed", "chat": "pass"}),
        ("4.53.3", "4.54.1", {"long_fp32": "regressed"}),
    ],
)
def test_real_bumps(compare, old, new, expected):
    code, tests = compare(release(old), release(new))
    assert code == 1
    assert {test["id"]: test["verdict"] for test in tests}.items() >= expected.items()


def test_autoawqs_stall_and_its_mended_answers(compare, capsys):
    """Recorded on an H100: fused layers, random:llama-1b with a RoPE base of 100,000, and 2,048 prompt tokens."""
    code, (test,) = compare(RELEASES / "autoawq-0.1.7.json", RELEASES / "autoawq-0.1.8.json")
    assert (code, test["reason"]) == (1, "answers_changed")
    assert test["causes"][:3] == [
        "the prompt seems to be computed again before token 2: that token does as much arithmetic as the first",
        "GPU kernel gemm_forward_4bit_cuda_m16n128k32: 45.2 ms more before token 2",
        "softmax in attn.QuantAttentionFused.forward allocates 11.0 GiB more before token 2",
    ]
    shown = capsys.readouterr().out
    assert "longest gap 492% longer before token 2 (16.9 ms -> 100 ms)" in shown
    assert 'the word "her" is 0.7 times as likely as it was.' in shown


def test_a_depth_curve_is_drawn(compare, capsys):
    curve = RELEASES.parent / "depth-curve-34b.csv"
    assert compare(curve, curve)[0] == 0
    assert re.search(r"speed over depth: .*31\.7 ms", capsys.readouterr().out, re.DOTALL)


def test_a_wider_tolerance_lets_a_bump_pass(compare):
    assert compare(release("4.52.4"), release("4.53.3"), "--tolerance=80%")[0] == 0


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: f"\n \n{text}".replace("}\n", "}\n\n").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("utf-16-le"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.rstrip().encode(),
        lambda text: text.replace("\n{", "\n\ufeff{").encode(),
        lambda text: text.replace("}\n", ',"loss":NaN,"format":"gguf"}\n').encode(),
        lambda text: re.sub(r'("prompt_tokens":\d+)', r"\1.0", text).encode(),
    ],
    ids=["bom", "crlf", "blank", "utf-16", "utf-16-le", "utf-16-be", "no-newline", "joined", "other-keys", "pandas"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(compare, tmp_path, save):
    saved = tmp_path / "saved.jsonl"
    saved.write_bytes(save(release("4.53.3").read_text()))
    assert compare(release("4.52.4"), saved) == compare(release("4.52.4"), release("4.53.3"))


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (LINE.replace("0.2", "NaN"), "token 2 has the time NaN"),
        (LINE.replace("0.3", "Infinity"), "token 3 has the time inf"),
        (LINE.replace("0.1", "-0.1"), "token 1 has a negative time"),
        (LINE.replace("0.3", "0.15"), "the times fall at token 3"),
        (LINE.replace("0.1, 0.2, 0.3", ""), "length >= 1"),
        (LINE.replace("{", '{"host_probe_s": NaN, '), "host_probe_s"),
        (LINE.replace("{", '{"format": 2, '), "format 2 is newer"),
        (LINE.replace('"process": "a", ', ""), "missing required field `process`"),
        (LINE[:40], "not valid JSON at column"),
        ("<<<<<<< HEAD", "merge-conflict markers"),
        ("[" * 100_000, "Each line should be like"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_line_is_named(compare, tmp_path, capsys, line, problem):
    bad = tmp_path / "bad.jsonl"
    bad.write_text(f"{LINE}\n\n{line}\n")
    assert compare(release("4.52.4"), bad) == (2, None)
    error = capsys.readouterr().err
    assert "bad.jsonl, line 3: " in error
    assert problem in error


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (None, "cannot be read"),
        ("\n", "holds no timings"),
        ('{"format": 2, "tests": []}', "line 1: format 2 is newer"),
        ('{\n  "format": 2,\n  "tests": []\n}', "line 2: format 2 is newer"),
        ("test,process\nchat,a\n", "line 1: "),
    ],
)
def test_a_bad_file_is_named(compare, tmp_path, capsys, content, problem):
    bad = tmp_path / "bad.json"
    if content is not None:
        bad.write_text(content)
    assert compare(bad, release("4.52.4")) == (2, None)
    assert problem in capsys.readouterr().err.partition("bad.json")[2]


def test_a_file_past_the_limit_is_refused_unread(compare, tmp_path, capsys):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(2**30)
    assert compare(tmp_path / "huge", tmp_path / "huge") == (2, None)
    assert "larger than the limit of 256 MiB" in capsys.readouterr().err


def test_an_input_is_never_overwritten(compare, tmp_path):
    (tmp_path / "out.json").write_text(LINE)
    assert compare(release("4.52.4"), tmp_path / "out.json") == (2, None)
    assert (tmp_path / "out.json").read_text() == LINE


def test_a_run_is_judged_again_as_the_plugin_judged_it(compare, project):
    project.write("def test_chat(llmperf): llmperf.measure(stream, tolerance='30%')")
    project.update()
    recorded = (project.path / "run.json").rename(project.path / "recorded.json")
    project.check(FIRST=2, DECODE=1.1)
    for old in (recorded, *project.baselines()):
        assert compare(old, project.path / "run.json") == (1, project.entries)


def timings(path, test="chat", first_s=lambda _: 0.1, lengths=(128,)):
    rows = (
        {
            "test": test,
            "process": process,
            "prompt_tokens": length,
            "token_times_s": [first_s(length), first_s(length) + 0.02],
        }
        for process in range(5)
        for length in lengths * 5
    )
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def curve(path, depths, slower=1.0):
    path.write_text("depth,tokens_per_second\n" + "".join(f"{depth},{50 / slower}\n" for depth in depths))
    return path


def test_prompts_of_unlike_lengths_are_judged_apart(compare, tmp_path):
    old = timings(tmp_path / "old", lengths=(128, 130, 4096))
    code, tests = compare(old, timings(tmp_path / "new", "chat", lambda n: 0.3 if n > 999 else 0.1, (128, 127, 4096)))
    verdicts = {test["name"]: test["verdict"] for test in tests}
    assert (code, verdicts) == (1, {"about 128 prompt tokens": "pass", "about 4,096 prompt tokens": "regressed"})


@pytest.mark.parametrize(("keywords", "verdict"), [({"test": "Chat"}, "new"), ({"lengths": (16,)}, "stale")])
def test_timings_that_cannot_be_compared_fail(compare, tmp_path, keywords, verdict):
    code, (test,) = compare(timings(tmp_path / "old"), timings(tmp_path / "new", **keywords))
    assert (code, test["verdict"]) == (1, verdict)


@pytest.mark.parametrize(
    ("depths", "slower", "verdict"),
    [(range(500, 9000, 1000), 2, "inconclusive"), ((0, 1000), 1, "stale"), (range(0, 9000, 1000), 1.3, "regressed")],
)
def test_a_curve_at_other_depths_or_fewer_or_slower_fails(compare, tmp_path, depths, slower, verdict):
    code, (test,) = compare(curve(tmp_path / "old", range(0, 9000, 1000)), curve(tmp_path / "new", depths, slower))
    assert (code, test["verdict"]) == (1, verdict)


def test_a_baseline_is_no_run_file_and_a_bad_name_is_told_in_words(tmp_path, capsys):
    baseline = next((RELEASES.parents[1] / "promises/format-1/baselines/sample").glob("*plain*"))
    assert main(["report", str(baseline), f"--html={tmp_path / 'a.html'}"]) == 2
    assert "a baseline, where a run file is needed" in capsys.readouterr().err
    (tmp_path / "bad.json").write_text(baseline.read_text().replace('"sample"', '"../x"'))
    assert main(["compare", str(tmp_path / "bad.json"), str(baseline)]) == 2
    assert "a machine's name takes only letters" in capsys.readouterr().err
