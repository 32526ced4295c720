"""The manual's examples run, its flags, metrics and reasons are those of the code, and its links lead somewhere."""

import ast
import os
import re
import shlex
import shutil
import sys
from itertools import pairwise

import pytest
import yaml

import pytest_llmperf
from pytest_llmperf.cli import main
from pytest_llmperf.cli.arguments import SEARCH_COMMANDS, make_parser
from pytest_llmperf.explain import findings
from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.verdicts import BEST_TO_WORST
from support import paced_server
from support.manual import PAGES, ROOT, blocks, examples, text
from support.project import QUICK

# Their examples need an engine or a server.
RUN_ELSEWHERE = {"engines.md", "architecture.md", "servers.md"}
RELEASES = ROOT / "tests/data/releases"
FLOOR_UNITS = {"ms": 1e-3, "MiB": 2**20, "cores": 1}
# Their first argument is a reason code.
GIVE_A_REASON = {"InvalidMeasurementError", "Problem", "Interference", "_failure"}


def anchors(name):
    headings = re.findall(r"^#+ (.*)", text(name), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def section(name, heading):
    return text(name).partition(f"\n## {heading}\n")[2].partition("\n## ")[0]


def rows(name, heading):
    """The cells of the tables under a heading."""
    lines = section(name, heading).splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("| ")]


def commands(name):
    """The words of each command in a page's `console` blocks. Its `sh` blocks need files or hosts of the reader's."""
    return [shlex.split(line)[1:] for block in blocks(name, "console") for line in block.splitlines()]


def source_nodes():
    sources = (path.read_text(encoding="utf-8") for path in ROOT.glob("pytest_llmperf/**/*.py"))
    return [node for source in sources for node in ast.walk(ast.parse(source))]


def names_in(cell):
    return re.findall(r"`(\w+)`", cell)


def words_of(node):
    """The plain strings that an expression can give."""
    if isinstance(node, ast.IfExp):
        return words_of(node.body) | words_of(node.orelse)
    if isinstance(node, ast.Subscript) and isinstance(node.value, ast.Dict):
        return set().union(*map(words_of, node.value.values))
    return (
        {node.value} if isinstance(node, ast.Constant) and re.fullmatch(r"[a-z]+(_[a-z]+)*", str(node.value)) else set()
    )


def reasons_of(node):
    """The code keeps no list of them. One is what follows a verdict, or is given or named as a reason."""
    if isinstance(node, ast.keyword) and node.arg == "reason":
        yield from words_of(node.value)
    if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]).lower() == "reason":
        yield from words_of(node.value)
    if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "_WORSE":
        yield from set().union(*map(words_of, node.value.values))
    if isinstance(node, ast.Call) and node.args and ast.unparse(node.func).rpartition(".")[2] in GIVE_A_REASON:
        yield from words_of(node.args[0])
    parts = node.args if isinstance(node, ast.Call) else node.elts if isinstance(node, ast.Tuple) else []
    for first, second in pairwise(parts):
        if words_of(first) & {*BEST_TO_WORST}:
            yield from words_of(second) - {*BEST_TO_WORST, "old"}  # The two sides are "new" and "old".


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


@pytest.mark.parametrize("name", ["README.md", "verdicts.md"])
def test_the_red_result_is_that_of_a_real_run(name, tmp_path):
    assert main(["report", str(RELEASES / "attention-fallback.json"), f"--markdown={tmp_path / 'red.md'}"]) == 0
    (shown,) = blocks(name, "text")
    real = (tmp_path / "red.md").read_text(encoding="utf-8").splitlines()
    assert [line for line in real if line in shown.splitlines()] == shown.splitlines()


def test_the_table_in_the_terminal_is_that_of_a_real_run(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    main(["compare", *(str(RELEASES / f"transformers-{version}.jsonl") for version in ("4.53.3", "4.54.1"))])
    assert capsys.readouterr().out.startswith(*blocks("reports.md", "text"))


def test_the_flags_in_the_manual_are_those_of_the_plugin(project):
    flag = re.compile(r"--llmperf[a-z-]*")
    real = set(flag.findall(project.pytest("--help").stdout.str()))
    assert {name for row in rows("reference.md", "Flags") for name in flag.findall(row[0])} == real
    assert set(flag.findall("".join(map(text, PAGES)))) == real


def test_the_commands_that_cannot_run_here_are_well_formed():
    lines = [line for name in PAGES for block in blocks(name, "sh") for line in block.splitlines()]
    found = [words for line in lines if "llmperf" in (words := shlex.split(line, comments=True))[:4]]
    found = [words[words.index("llmperf") + 1 :] for words in found if words[0] != "pytest"]
    assert len(found) >= 10
    for words in found:
        _, for_pytest = make_parser().parse_known_args(words[: words.index("--")] if "--" in words else words)
        assert all(words[0] in SEARCH_COMMANDS and each.endswith(".py") for each in for_pytest), words


def test_the_inputs_of_the_action_are_all_described():
    documented = {name for row in rows("ci.md", "GitHub Actions") for name in re.findall(r"`([\w-]+)`", row[0])}
    assert documented == yaml.safe_load((ROOT / "action.yml").read_text(encoding="utf-8"))["inputs"].keys()


def test_the_findings_are_those_of_the_code():
    calls = (node for node in source_nodes() if isinstance(node, ast.Call))
    codes = (call.args[0] for call in calls if ast.unparse(call.func) == "Finding")
    real = {getattr(findings, code.id) if isinstance(code, ast.Name) else code.value for code in codes}
    assert set(names_in(section("reference.md", "Findings"))) == real


def test_the_reference_names_every_public_type():
    types = {name for name in pytest_llmperf.__all__ if not name.endswith("Error")}
    assert types <= set(names_in(text("reference.md").partition("\n## ")[0]))


def test_the_tables_of_metrics_are_those_of_the_code():
    documented = {name: row[2] for row in rows("reference.md", "Metrics") for name in names_in(row[0])}
    assert documented.keys() == METRICS.keys()
    for name, cell in documented.items():
        tolerance, _, floor = cell.partition("; ")
        amount, unit, *_ = floor.split() or ("0", "ms")
        share = None if "not gated" in tolerance else 0 if tolerance == "none" else int(tolerance.split("%")[0]) / 100
        figures = share, float(amount) * FLOOR_UNITS[unit]
        assert figures == pytest.approx((METRICS[name].tolerance, METRICS[name].floor)), name


def test_the_table_of_verdicts_is_that_of_the_code():
    assert {name for row in rows("verdicts.md", "What to do") for name in names_in(row[0])} == {*BEST_TO_WORST}


def test_the_tables_of_reasons_are_those_of_the_code():
    documented = {name for row in rows("reference.md", "Reason codes") for name in names_in(row[0])}
    nodes = source_nodes()
    assert {reason for node in nodes for reason in reasons_of(node)} - documented == set()
    assert documented - {word for node in nodes for word in words_of(node)} == set()


@pytest.mark.slow
def test_the_examples_of_a_started_server_pass(project, tmp_path):
    stand_in = tmp_path / "llama-server"
    command = shlex.join([sys.executable, paced_server.__file__])
    stand_in.write_text(f'#!/bin/sh\nshift 4\nexec {command} "$@"\n')
    stand_in.chmod(0o755)
    # The second example is for a server that is running already, and tests/servers runs that.
    serving, _, under_load = examples("servers.md")
    source = f"{serving}\n{under_load}".replace('{"ttft_s": 0.5}', '{"ttft_s": 1e6}')
    project.configure(injected=False)
    project.write(source)
    project.check(*QUICK, PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}").assert_outcomes(passed=4)
    assert [entry["name"] for entry in project.entries] == [None, None, None, "1 user", "4 users", "16 users"]


@pytest.mark.slow
@pytest.mark.engine("transformers")
def test_the_examples_pass(project):
    project.configure("llmperf_budget = 0", injected=False)
    sources = [each for name in PAGES if name not in RUN_ELSEWHERE for each in examples(name)]
    for number, source in enumerate(sources):
        (project.path / f"test_{number}.py").write_text(source)
    result = project.check()
    result.assert_outcomes(passed=sum(source.count("def test_") for source in sources))
    result.stdout.fnmatch_lines(["stages: *", "* retrieve", "* generate"])
    assert set(project.verdicts) == {"new"}


@pytest.mark.slow
@pytest.mark.engine("transformers")
def test_getting_started_works_as_written(project):
    # The times are real, and whether this machine is calm is not what is tested.
    tolerance = "ttft_s=9999%,tokens_per_second=9999%,token_gap_s=9999%,unseen_tokens_per_second=9999%"
    project.configure("llmperf_budget = 0", f"llmperf_tolerance = {tolerance}", injected=False)
    (project.path / "test_chat.py").write_text(examples("getting-started.md")[0])
    for program, *arguments in commands("getting-started.md"):
        assert getattr(project, program)(*arguments).ret == 0
    assert len(project.baselines()) == 1
    assert "test_chat" in (project.path / "report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_the_commands_of_every_page_run(project):
    project.write()
    shutil.copytree(ROOT / "tests/data", project.path / "tests/data", ignore=shutil.ignore_patterns("traces", "crews"))
    project.commit()
    project.update().assert_outcomes(passed=1)
    project.commit()
    for program, *arguments in (words for name in PAGES if name != "getting-started.md" for words in commands(name)):
        is_of_a_regression = any("4.54.1" in each for each in arguments)
        assert getattr(project, program)(*arguments).ret == is_of_a_regression, arguments


@pytest.mark.slow
@pytest.mark.engine("transformers")
def test_the_examples_of_workloads_pass(project):
    """The service and speech need real models, and run with the engine's tests."""
    project.configure("llmperf_budget = 0", injected=False)
    result = project.check(ROOT / "examples" / "test_depth.py", "-c", "tox.ini", "--rootdir=.")
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(["speed over depth: *"])
