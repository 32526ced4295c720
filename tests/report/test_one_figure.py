"""A change is one number, in the same words wherever a person reads it."""

import html
import re
from argparse import Namespace

import pytest
from msgspec.structs import replace
from sample_runs import on_prompts, outcome, paired, processes, run, under_load

from pytest_llmperf.cli import verdicts
from pytest_llmperf.judge.messages import change_in_words
from pytest_llmperf.judge.outcomes import judge
from pytest_llmperf.records.metrics import resolve_tolerances
from pytest_llmperf.records.verdicts import MetricVerdict
from pytest_llmperf.report import changes, github, markdown, page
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
        "allowing for the machine",
    ),
    "a carried loss": (after_earlier_updates, "ttft_s", "25% slower", "counting earlier updates"),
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
