"""A change is one number, in the same words wherever a person reads it."""

import html
import re
from argparse import Namespace
from pathlib import Path

import pytest
from msgspec.structs import replace
from sample_runs import on_prompts, outcome, paired, processes, run, side, under_load

from pytest_llmperf.cli import verdicts
from pytest_llmperf.judge.messages import change_in_words
from pytest_llmperf.judge.outcomes import judge
from pytest_llmperf.records.metrics import resolve_tolerances
from pytest_llmperf.records.verdicts import MetricVerdict
from pytest_llmperf.report import changes, comment, details, github, markdown, page, recording
from pytest_llmperf.report.explanation import explain
from support.records import baseline, measurement
from support.runner_log import commands


def after_earlier_updates():
    old = replace(baseline(processes=processes()), carried={"ttft_s": 1.04})
    return judge(measurement(processes=processes(3, first_us=120_000)), old, resolve_tolerances())


CASES = {
    "a time": (lambda: outcome(first_us=184_000), "ttft_s", "84% slower", ""),
    "a rate": (lambda: outcome(gap_us=30_000), "tokens_per_second", "51% slower", ""),
    "a gain": (lambda: outcome(gap_us=15_000), "tokens_per_second", "33% faster", ""),
    "doubt": (lambda: outcome(count=1, first_us=112_000), "ttft_s", "11% slower", ""),
    "pairs": (paired, "ttft_s", "23% slower", ""),
    "prompts": (on_prompts, "ttft_s", "30% slower", "on 5 of 20 prompts"),
    "load": (lambda: under_load(8), "ttft_s", "600% slower", ""),
    "a slower machine": (
        lambda: outcome(first_us=216_000, gap_us=21_600, probe_us=5400),
        "ttft_s",
        "98% slower",
        "adjusted for the machine",
    ),
    "a carried loss": (after_earlier_updates, "ttft_s", "25% slower", "including earlier updates"),
}


@pytest.mark.parametrize(("make", "metric", "words", "beside"), CASES.values(), ids=list(CASES))
def test_every_output_has_the_same_figure(make, metric, words, beside, capsys, monkeypatch):
    judged = make()
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    github.publish([judged])
    [(_, _, annotation)] = commands(capsys.readouterr().out)
    verdicts.report([judged], {}, Namespace(json=None, verbose=False))
    terminal = capsys.readouterr().out
    body = page.render([run(judged)], None).partition("<body>")[2]
    on_page = html.unescape(" ".join(re.sub("<[^>]*>", " ", body).split()))

    title = "first token" if metric == "ttft_s" else "decode"
    value = re.escape(changes.cell(judged, metric).partition(" (")[0])
    in_sentences, in_tables = rf"{title} (?:looks )?", rf"{value} \(?"
    for text, starts in [
        (judged.message, [in_sentences]),
        (annotation, [in_sentences]),
        *((each, [in_sentences, in_tables]) for each in (terminal, markdown.render([judged]), on_page)),
    ]:
        for start in starts:
            assert set(re.findall(rf"{start}([\d.]+% \w+)", text, re.IGNORECASE)) == {words}
        assert text is judged.message or len(re.findall(rf"{words},? ?{beside}", text)) == text.count(words)


@pytest.mark.parametrize(
    ("metric", "before", "now", "change", "sentence"),
    [
        ("ttft_s", 0.1, 0.15, 0.5, "first token 50% slower (100 ms -> 150 ms)"),
        (
            "ttft_s",
            0.016,
            0.0185,
            0.005,
            "first token 0.5% slower, from paired trials (16.0 ms -> 18.5 ms, 16% more time before adjustment)",
        ),
        ("ttft_s", 0.5, 0.498, 0.004, "first token 0.4% slower (500 ms -> 498 ms, 0.4% less time before adjustment)"),
        (
            "ttft_s",
            0.1,
            0.1,
            0.2,
            "first token 20% slower, from paired trials (100 ms -> 100 ms, equal before adjustment)",
        ),
        ("ttft_s", 0.1, 0.05, -0.5, "first token 100% faster (100 ms -> 50.0 ms, 50% less time)"),
        ("tokens_per_second", 60, 40, 0.5, "decode 50% slower per token (60.0 -> 40.0 tokens/s, 33% fewer)"),
        ("tokens_per_second", 60, 40, None, "decode 50% slower per token (60.0 -> 40.0 tokens/s, 33% fewer)"),
        ("tokens_per_second", 40, 60, -1 / 3, "decode 50% faster (40.0 -> 60.0 tokens/s)"),
    ],
)
def test_two_values_never_seem_to_contradict_their_change(metric, before, now, change, sentence):
    figures = MetricVerdict(value=now, baseline=before, change=change, verdict="regressed", tolerance=0.05)
    assert changes.sentence(replace(paired(), metrics={metric: figures}), metric) == sentence


def test_every_output_with_both_values_gives_their_own_change():
    judged = CASES["a slower machine"][0]()
    own = changes.of_values(judged, "ttft_s")
    assert re.fullmatch(r"11\d% more time before adjustment", own)
    whole = run(judged)
    for text in (explain(judged), markdown.render([judged]), comment.render(whole), recording.describe(judged, Path())):
        assert f" ms, {own})" in text
    # The card, the verdict's line and the strip.
    assert page.render([whole], None).count(own) == 3


@pytest.mark.parametrize(("ratio", "is_noted"), [(1.3, True), (None, False)])
def test_sides_say_so_where_a_change_is_not_the_ratio_of_their_medians(ratio, is_noted):
    first, other = side("eager"), side("4-bit", first_us=150_000)
    ratio = ratio or other.metrics["ttft_s"].value / first.metrics["ttft_s"].value
    sides = [first, side("4-bit", {"ttft_s": ratio}, first_us=150_000)]
    for text in ("\n".join(details.lines(sides, 80)), page.render([run(*sides)], None)):
        assert ("come from paired trials" in text) == is_noted


@pytest.mark.parametrize(
    ("metric", "before", "now", "words"),
    [
        ("error_rate", 0.0, 0.12, "12 points higher"),
        ("error_rate", 0.0, 0.0, "same"),
        ("kept_bytes", 0, 2 * 2**20, "2.00 MiB more"),
        ("ttft_s", None, 0.1, ""),
    ],
)
def test_a_change_from_nothing_is_no_share(metric, before, now, words):
    assert change_in_words(metric, MetricVerdict(value=now, baseline=before)) == words
