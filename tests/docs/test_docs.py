"""The manual's examples run, its flags exist, and its links lead somewhere."""

import re
import shlex

import pytest

from support.manual import PAGES, ROOT, blocks, examples, text

# Their examples need an engine or a server, and run with its tests.
RUN_ELSEWHERE = {"engines.md", "servers.md"}


def anchors(name):
    headings = re.findall(r"^#+ (.*)", text(name), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text(name)):
        target = PAGES[name].parent / (path or name)
        if not target.exists() or (anchor and anchor not in anchors(target.name)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    assert [name for name in PAGES if f"(docs/{name})" not in text("README.md")] == ["README.md"]


def test_the_flags_in_the_manual_are_those_of_the_plugin(project):
    flag = re.compile(r"--llmperf[a-z-]*")
    assert set(flag.findall("".join(map(text, PAGES)))) == set(flag.findall(project.pytest("--help").stdout.str()))


@pytest.mark.slow
@pytest.mark.engine("transformers")
def test_the_examples_pass(project):
    project.configure("llmperf_budget = 0", injected=False)
    sources = [each for name in PAGES if name not in RUN_ELSEWHERE for each in examples(name)]
    for number, source in enumerate(sources):
        (project.path / f"test_{number}.py").write_text(source)
    project.check().assert_outcomes(passed=sum(source.count("def test_") for source in sources))
    assert set(project.verdicts) == {"new"}


@pytest.mark.slow
@pytest.mark.engine("transformers")
def test_getting_started_works_as_written(project):
    # The times are real, and whether this machine is calm is not what is tested.
    tolerance = "ttft_s=9999%,tokens_per_second=9999%,token_gap_s=9999%,unseen_tokens_per_second=9999%"
    project.configure("llmperf_budget = 0", f"llmperf_tolerance = {tolerance}", injected=False)
    (project.path / "test_chat.py").write_text(examples("getting-started.md")[0])
    for line in blocks("getting-started.md", "console")[0].splitlines():
        _, program, *arguments = shlex.split(line)
        assert getattr(project, program)(*arguments).ret == 0
    assert len(project.baselines()) == 1
    assert "test_chat" in (project.path / "report.html").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.engine("transformers")
def test_the_examples_of_workloads_pass(project):
    project.configure("llmperf_budget = 0", injected=False)
    files = [ROOT / "examples" / name for name in ("test_depth.py",)]
    result = project.check(*files, "-c", "tox.ini", "--rootdir=.")
    result.assert_outcomes(passed=3)
    result.stdout.fnmatch_lines(["speed over depth: *", "stages: *", "* retrieve", "* prompt", "* generate"])
