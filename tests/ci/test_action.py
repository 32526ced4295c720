"""The shell steps of action.yml, run as a runner would run them, and the example workflows."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from markdown_it import MarkdownIt

from support.github_api import GitHub
from support.wheels import Shop

ROOT = Path(__file__).parents[2]
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
WORKFLOWS = sorted(ROOT.glob("examples/workflows/*.yml"))
PLACEHOLDER = "OWNER/pytest-llmperf@main"
LINTERS = "micromamba create -p DIR -c conda-forge actionlint shellcheck"
TWO_TESTS = """
    @pytest.mark.parametrize("name", ["a b", "c"])
    def test_chat(llmperf, name):
        llmperf.measure(stream)
"""


@pytest.fixture
def action(project, tmp_path):
    """Runs the action in the project. Keywords in capitals are variables, and the others are its inputs."""

    def run(**keywords):
        temp = Path(tempfile.mkdtemp(dir=tmp_path))
        given = {"python": sys.executable, "install": "false"} | keywords
        context = {f"inputs.{name}": given.get(name, spec["default"]) for name, spec in ACTION["inputs"].items()}
        context |= {"github.token": "any", "github.event.pull_request.number": given.get("pull_request", "")}
        runner = {name: str(value) for name, value in keywords.items() if name.isupper()} | {
            "GITHUB_ACTIONS": "true",
            "GITHUB_ACTION_PATH": str(ROOT),
            "GITHUB_WORKSPACE": str(project.path),
            "GITHUB_OUTPUT": str(temp / "output"),
            "GITHUB_STEP_SUMMARY": str(temp / "summary"),
            "RUNNER_TEMP": str(temp),
        }
        result = SimpleNamespace(green=True, log="", artifacts={})
        (temp / "summary").touch()

        def fill(text):
            return re.sub(r"\$\{\{ (\S+) }}", lambda match: context.get(match[1], ""), text)

        for step in ACTION["runs"]["steps"]:
            if not (holds(step.get("if", "success()"), context | {"success()": result.green})):
                continue
            if step.get("uses", "").startswith("actions/cache/"):
                use_cache(step["uses"], project.path / fill(step["with"]["path"]), tmp_path / "cache")
                continue
            if "uses" in step:
                name, hidden = fill(step["with"]["name"]), step["with"].get("include-hidden-files")
                left_out = None if hidden else shutil.ignore_patterns(".*")
                result.artifacts[name] = shutil.copytree(fill(step["with"]["path"]), temp / name, ignore=left_out)
                context[f"steps.{step.get('id')}.outputs.artifact-url"] = f"https://example.invalid/{name}"
                continue
            (temp / "output").write_text("")
            (temp / "step.sh").write_text(step["run"])
            done = subprocess.run(
                ["bash", "--noprofile", "--norc", "-eo", "pipefail", temp / "step.sh"],
                cwd=project.path / fill(step["working-directory"]),
                env=os.environ | runner | {name: fill(value) for name, value in step["env"].items()},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            result.green &= done.returncode == 0
            result.log += done.stdout
            for name, _, value in (line.partition("=") for line in (temp / "output").read_text().splitlines()):
                context[f"steps.{step['id']}.outputs.{name}"] = value
        print(result.log)
        vars(result).update({name: fill(spec["value"]) for name, spec in ACTION["outputs"].items()})
        result.summary = (temp / "summary").read_text()
        return result

    return run


def use_cache(uses, path, cache):
    source, target = (cache, path) if "restore" in uses else (path, cache)
    if source.exists():
        shutil.copytree(source, target, dirs_exist_ok=True)


def holds(condition, context):
    """As much of GitHub's expressions as the action uses."""
    terms = (term.partition(" == ") for term in condition.strip("${} ").split(" && ") if term != "!cancelled()")
    return all(context.get(name) == value.strip("'") if value else context.get(name) for name, _, value in terms)


def git(*args):
    return subprocess.check_output(["git", "-c", "user.name=A", "-c", "user.email=a@example.com", *args], text=True)


@pytest.mark.slow
def test_from_no_baseline_to_green_to_red(project, action):
    project.write()
    first = action()
    assert (first.green, first.verdicts) == (False, "new")

    recorded = action(mode="record", args="--llmperf-processes=2")
    assert recorded.green
    shutil.rmtree(project.path / "baselines")
    shutil.copytree(recorded.artifacts["llmperf-baselines"], project.path, dirs_exist_ok=True)
    green = action()
    assert (green.green, green.verdicts, list(green.artifacts)) == (True, "pass", ["llmperf-check"])

    red = action(DECODE=2)
    assert (red.green, red.verdicts) == (False, "regressed")
    assert {path.name for path in red.artifacts["llmperf-check"].iterdir()} == {"run.json", "junit.xml", "report.html"}
    assert red.summary.count("regressed: decode") == 1


def test_the_programs_of_the_environment_are_on_the_path(project, action):
    project.write("import shutil\ndef test_chat(llmperf): assert shutil.which('llmperf') and llmperf.measure(stream)")
    assert action(strict="false", PATH=os.defpath).green


@pytest.mark.slow
def test_on_other_hardware_a_shallow_checkout_is_deepened_and_guarded(project, action, tmp_path):
    project.write()
    project.update("--llmperf-machine=laptop")
    project.commit()
    project.write("def test_chat(llmperf):\n    llmperf.measure(lambda: stream(gap_s=0.03))")
    project.commit()
    git("clone", "--depth=1", project.path.as_uri(), tmp_path / "checkout")
    result = action(**{"working-directory": str(tmp_path / "checkout")})
    assert (result.green, result.verdicts) == (False, "regressed")


@pytest.mark.slow
def test_shards_hand_back_only_what_they_wrote_and_their_runs_merge(project, action):
    project.write(TWO_TESTS)
    for number in (1, 2):
        shard = action(mode="record", shard=f"{number}/2", args="--llmperf-processes=1 --llmperf-baselines=.perf")
        assert len(list(shard.artifacts[f"llmperf-baselines-{number}-of-2"].glob(".perf/*/test_app*.json"))) == 1
        shutil.copytree(shard.results, project.path / "shards" / str(number))
    merged = action(mode="report", runs=str(project.path / "shards"))
    assert merged.green
    assert len(json.loads(Path(merged.results, "run.json").read_text())["tests"]) == 2
    assert "test_chat" in merged.summary.replace("\\", "")


@pytest.mark.slow
def test_ab_times_a_commit_against_its_parent(project, action):
    git("init")
    for gap_s in (0.02, 0.04):
        project.write(f"def chat():\n    return stream(gap_s={gap_s})", name="app")
        project.write("import app\ndef test_chat(llmperf):\n    llmperf.measure(app.chat)")
        git("add", "*.py", "tox.ini")
        git("commit", "-m", "Any")
    result = action(mode="ab", old="git:HEAD^1\n")
    assert (result.green, result.verdicts) == (False, "regressed")
    assert result.summary.count("regressed: decode") == 1


@pytest.mark.slow
def test_a_red_check_is_bisected(action, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD")
    shop = Shop(tmp_path, tmp_path / "cache")
    shop.history("toy-engine", 0, 1, 1)
    shop.install("toy-engine==1")
    shop.record()
    shop.install("toy-engine==3")
    inputs = {"python": str(shop.python), "working-directory": str(shop.path), **shop.environment}
    assert action(**inputs).verdicts == "regressed"

    found = action(mode="bisect", args="--no-index", **inputs)
    assert found.green
    assert "\n    Culprit: toy-engine, last good 1, first bad 2" in found.summary
    assert found.summary.startswith("### llmperf bisect")
    assert json.loads((found.artifacts["llmperf-bisect"] / "bisect.json").read_text())["culprits"]


@pytest.mark.slow
def test_a_pass_is_remembered_from_one_checkout_to_the_next(project, action):
    project.write()
    project.update()
    project.write("def test_chat(llmperf):\n    llmperf.measure(lambda: stream())")
    project.commit()
    for changed, verdict in [("true", "pass"), ("true", "unaffected"), ("false", "pass")]:
        shutil.rmtree(project.path / ".llmperf")
        result = action(changed=changed)
        assert (result.green, result.verdicts) == (True, verdict)


@pytest.mark.program("gh", install="micromamba create -p DIR -c conda-forge gh")
def test_one_comment_is_made_edited_and_resolved(project, action, tmp_path):
    project.write("""
        @pytest.mark.parametrize("name", ["@octocat `<img src=x>` #1"])
        def test_chat(llmperf, name):
            llmperf.measure(stream)
    """)
    project.update()
    (tmp_path / "runs").mkdir()

    def push(**variables):
        project.check(**variables)
        shutil.copy(project.path / "run.json", tmp_path / "runs")
        result = action(
            mode="report", runs=str(tmp_path / "runs"), comment="true", pull_request="7", **github.variables
        )
        assert result.green
        return result

    with GitHub(tmp_path) as github:
        push()
        assert not github.comments

        push(DECODE=2)
        (first,) = github.bodies
        assert "decode 100% slower" in first
        assert re.search(r"next +llmperf \w+", first), first
        assert "(https://example.invalid/llmperf-report)" in first
        rendered = MarkdownIt().render(first)
        assert "@octocat" in rendered
        assert not re.search("@octocat|<img|#1", re.sub(r"(?s)<code.*?</code>", "", rendered))

        # Those who quote it come first, and fill more than a page.
        github.comments[:0] = [{"id": 100 + each, "user": {"type": "User"}, "body": first} for each in range(3)]
        push(DECODE=3)
        assert github.bodies[:-1] == [first] * 3
        assert "decode 200% slower" in github.bodies[-1]

        push()
        assert github.bodies[:-1] == [first] * 3
        assert "resolved" in github.bodies[-1]
        assert "slower" not in github.bodies[-1]

        github.may_write = False
        refused = push(DECODE=2)
        assert "No comment was made" in refused.log
        assert "decode 100% slower" in refused.summary


def test_record_pushes_the_baselines_to_a_branch(project, tmp_path):
    step = yaml.safe_load((ROOT / "examples/workflows/record.yml").read_text())["jobs"]["hand-back"]["steps"][-1]
    git("init")
    git("commit", "--allow-empty", "-m", "Any")
    git("init", "--bare", tmp_path / "origin")
    git("remote", "add", "origin", tmp_path / "origin")
    runner = {"RUNNER_TEMP": tmp_path, "GITHUB_STEP_SUMMARY": tmp_path / "summary", "GITHUB_RUN_ID": "7"}
    variables = os.environ | runner | {"GITHUB_RUN_ATTEMPT": "1"}
    subprocess.run(["bash", "-ec", step["run"]], env=variables, check=True)
    assert not git("ls-remote", "origin")

    (tmp_path / "recorded/baselines").mkdir(parents=True)
    (tmp_path / "recorded/baselines/new.json").touch()
    subprocess.run(["bash", "-ec", step["run"]], env=variables, check=True)
    assert git("ls-tree", "-r", "--name-only", "origin/llmperf-baselines-7-1") == "baselines/new.json\n"


def test_arguments_are_split_and_never_run(project, action):
    project.write(TWO_TESTS)
    result = action(strict="false", args="""'test_app.py::test_chat[a b]'\n --deselect "$(touch ran); `touch ran`" """)
    assert result.green
    assert "1 passed" in result.log
    assert not (project.path / "ran").exists()


@pytest.mark.parametrize(
    ("inputs", "error"),
    [
        ({"mode": "update"}, "mode must be check, record"),
        ({"strict": "no"}, "must be true or false"),
        ({"changed": "yes"}, "must be true or false"),
        ({"comment": "true"}, "comment needs mode report"),
        ({"shard": "1/2\nfolder=/"}, "shard must be I/N"),
        ({"shard": "1/2", "mode": "ab"}, "with mode check or record"),
        ({"python": ".venv/bin/python"}, "python names no interpreter"),
        ({"args": "-k 'chat"}, "args cannot be split: No closing quotation"),
        ({"mode": "report"}, "There is no run.json"),
        ({"mode": "report", "runs": "never-downloaded"}, "There is no run.json"),
    ],
)
def test_bad_inputs_are_refused(action, inputs, error):
    result = action(**inputs)
    assert not result.green
    assert re.fullmatch(f"::error title=pytest-llmperf::.*{error}.*\n", result.log)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [["--seed"], []], ids=["pip", "uv"])
def test_the_action_installs_its_own_copy(project, action, tmp_path, seed):
    subprocess.run(
        [sys.executable, "-m", "uv", "venv", *seed, "--python", sys.executable, tmp_path / "env"], check=True
    )
    project.write()
    result = action(
        python=str(tmp_path / "env/bin/python"),
        install="true",
        strict="false",
        PYTHONPATH=ROOT / "tests",
        PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    )
    assert (result.green, result.verdicts) == (True, "new")
    assert Path(result.results, "report.html").exists()


@pytest.mark.parametrize("path", WORKFLOWS, ids=lambda path: path.name)
def test_a_workflow_gives_away_no_more_than_it_must(path):
    workflow = yaml.safe_load(path.read_text())
    events = workflow[True]  # YAML reads `on` so.
    assert workflow["permissions"] == {"contents": "read"}
    assert "pull_request_target" not in events
    for job in workflow["jobs"].values():
        assert job["timeout-minutes"]
        assert not any("${{" in step.get("run", "") for step in job["steps"])
        if any(step.get("uses") == PLACEHOLDER and step["with"].get("mode") is None for step in job["steps"]):
            assert job["steps"][0]["with"]["fetch-depth"] == 0
        if "pull-requests" in job.get("permissions", {}):
            assert not any("checkout" in step.get("uses", "") for step in job["steps"])
        if "self-hosted" in job["runs-on"]:
            assert "permissions" not in job
            assert job["steps"][0]["with"]["persist-credentials"] is False
            assert "pull_request" not in events or "head.repo.full_name == github.repository" in job["if"]


@pytest.mark.program("actionlint", install=LINTERS)
@pytest.mark.program("shellcheck", install=LINTERS)
def test_actionlint_passes_every_workflow_against_the_actions_inputs(tmp_path):
    folder = tmp_path / ".github/workflows"
    folder.mkdir(parents=True)
    (tmp_path / ".git").mkdir()
    (folder.parent / "actionlint.yaml").write_text("self-hosted-runner:\n  labels: [gpu]\n")
    shutil.copy(ROOT / "action.yml", tmp_path)
    for path in WORKFLOWS:
        assert PLACEHOLDER in path.read_text()
        (folder / path.name).write_text(path.read_text().replace(PLACEHOLDER, "./"))
    subprocess.run(["actionlint"], cwd=tmp_path, check=True)


@pytest.mark.program("shellcheck", install=LINTERS)
@pytest.mark.parametrize("step", [step for step in ACTION["runs"]["steps"] if "run" in step], ids=lambda s: s["name"])
def test_shellcheck_passes_the_actions_steps(step):
    assert "${{" not in step["run"]
    subprocess.run(["shellcheck", "--shell=bash", "-"], input=step["run"], text=True, check=True)
