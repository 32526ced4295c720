"""`llmperf init`, in this process, with made-up packages."""

import configparser
import json
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from pytest_llmperf import cli
from pytest_llmperf.backends import checkpoints
from pytest_llmperf.backends.registry import Entry
from pytest_llmperf.machine import packages
from pytest_llmperf.machine.distribution import Distribution
from pytest_llmperf.records.errors import InputError

ROOT = Path(__file__).parents[2]
LINTERS = "micromamba create -p DIR -c conda-forge actionlint shellcheck"
TINY = "random:llama-tiny"
TEST, WORKFLOW = "tests/test_llmperf.py", ".github/workflows/llmperf.yml"
COMMIT = "0123456789abcdef0123456789abcdef01234567"
ENGINES = {"transformers": "5.1.0", "torch": "2.9.0+cpu", "llama-cpp-python": "0.3.9", "huggingface-hub": "1.0"}
PINS = "transformers==5.1.0 torch==2.9.0"
IS_PULL_REQUEST = "github.event_name == 'pull_request'"
CHECK = (
    f"python -m pytest -m llmperf --llmperf-strict ${{{{ {IS_PULL_REQUEST} && '--llmperf-changed' || '--llmperf' }}}}"
)
CHANGED = {"changed": f"${{{{ {IS_PULL_REQUEST} }}}}"}
APP = '[project]\nname = "app"\nversion = "1"\n'
LOCK = '[[package]]\nname = "transformers"\n[[package]]\nname = "torch"\n'


def from_git(url, **more):
    return {"url": url, "vcs_info": {"vcs": "git", "commit_id": COMMIT}, **more}


ON_GITHUB = from_git("https://github.com/acme/perf.git")


@pytest.fixture
def here(tmp_path, monkeypatch):
    (tmp_path / "app").mkdir()
    monkeypatch.chdir(tmp_path / "app")
    monkeypatch.delenv("UV_RUN_RECURSION_DEPTH", raising=False)
    return Path.cwd()


@pytest.fixture
def init(here, tmp_path, monkeypatch, capsys):
    def run(*arguments, origin=ON_GITHUB, installer="pip", missing=(), exits=0):
        info = tmp_path / "pytest_llmperf-0.1.0.dist-info"
        about = {"METADATA": "Name: pytest-llmperf\nVersion: 0.1.0\n", "INSTALLER": installer}
        write(about | {"direct_url.json": json.dumps(origin)}, info)
        monkeypatch.setattr(packages, "distributions", lambda: {"pytest-llmperf": Distribution(info)})
        monkeypatch.setattr(packages, "installed", lambda: ENGINES)
        monkeypatch.setattr(Entry, "missing", property(lambda entry: entry.needs[0] if entry.name in missing else None))
        code = cli.main(["init", *arguments])
        out, err = capsys.readouterr()
        assert code == exits, err
        commands = [line.strip() for line in out.splitlines()[-2:]]
        return SimpleNamespace(said=" ".join((out + err).split()), commands=commands)

    return run


def write(files, folder=Path()):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())


def git(*arguments):
    return subprocess.run(["git", *arguments], check=True, capture_output=True, text=True).stdout


def everything():
    return {path.as_posix(): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def steps(path=WORKFLOW):
    return yaml.safe_load(Path(path).read_text("utf-8"))["jobs"]["check"]["steps"]


def installs(path=WORKFLOW):
    script = steps(path)[2]["run"].partition('"$GITHUB_PATH"\n')[2]
    return [line for line in script.splitlines() if not line.startswith("#")]


def marker(path=TEST):
    (test,) = (each for each in runpy.run_path(str(Path(path).absolute())).values() if hasattr(each, "pytestmark"))
    return test.pytestmark[0].kwargs


def test_an_empty_folder_gets_four_files_and_two_commands(init, monkeypatch):
    result = init(TINY)
    assert set(everything()) == {TEST, "pytest.ini", WORKFLOW, "baselines/.gitattributes"}
    assert marker() == {"model": TINY, "prompt_tokens": 32, "new_tokens": 8}
    assert steps()[0]["with"] == {"persist-credentials": False, "fetch-depth": 0}
    assert result.commands[0].endswith("pytest -m llmperf --llmperf-update")

    write({"baselines/machine/test.json": "", "notes.txt": ""})
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_NAME", "Test")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "test@example.invalid")
    subprocess.run(result.commands[1], shell=True, check=True)
    assert git("status", "--porcelain") == "?? notes.txt\n"
    assert git("check-attr", "linguist-generated", "baselines/machine/test.json").endswith(": set\n")


def test_a_second_run_changes_nothing(init):
    write({"pyproject.toml": APP})
    first, before = init(TINY), everything()
    again = init("random:moe-tiny", missing=["transformers"])
    assert (everything(), again.commands) == (before, first.commands)
    assert f"kept {TEST} kept pyproject.toml kept {WORKFLOW} kept llmperf-baselines/.gitattributes" in again.said
    assert f"{TEST} was there already" in again.said


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pytest.ini", "# Mine\n[pytest] ; why\ntestpaths =\n  checks\n[other]\na = 100%\n"),
        (".pytest.ini", "[pytest]\r\ntestpaths = checks"),
        ("tox.ini", "[tox]\nenv_list = py\n\n[pytest]\ntestpaths = checks\n"),
        ("setup.cfg", "[metadata]\nname = é\n[tool:pytest]\ntestpaths = docs checks/tests\n"),
        ("pyproject.toml", '[ tool."pytest".ini_options ]  # why\ntestpaths = ["checks"]\n[tool.ruff]\n'),
        ("pyproject.toml", 'a = """\n[tool.pytest.ini_options]\n"""\n[tool.pytest.ini_options]\ntestpaths = "checks"'),
        ("pyproject.toml", '[tool.pytest]\ntestpaths = ["checks"]\n'),
        ("pytest.toml", '[pytest]\ntestpaths = ["checks"]\n'),
    ],
)
def test_our_settings_join_those_that_pytest_reads(init, name, text):
    write({"pyproject.toml": "", "tox.ini": "[tox]\n", name: text})
    Path(name).chmod(0o640)
    before = everything()
    assert f"added to {name}" in init(TINY).said
    lines = Path(name).read_bytes().decode().splitlines(keepends=True)
    assert "".join(line for line in lines if not line.startswith("llmperf_")).rstrip() == text.rstrip()
    assert [each for each, content in before.items() if everything()[each] != content] == [name]
    assert Path(name).stat().st_mode & 0o777 == 0o640
    assert len(list(Path("checks").rglob("test_llmperf.py"))) == 1
    assert next(lines[at - 1] for at, line in enumerate(lines) if line.startswith("llmperf_")).count("pytest") == 1


def test_pytest_takes_the_settings_and_collects_the_test_under_its_own_names(init):
    write({"setup.cfg": "[tool:pytest]\npython_files = check_*.py\npython_functions = it_\ntestpaths = one.py\n"})
    write({"one.py": "", "conftest.py": "def pytest_configure(config): print(config.getini('llmperf_baselines'))"})
    record = shlex.split(init(TINY).commands[0].partition("pytest -m")[2])
    options = ["--collect-only", "-q", "--strict-config", "-p", "llmperf"]
    only_ours = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    out = subprocess.check_output([sys.executable, "-m", "pytest", *options, "-m", *record], env=only_ours, text=True)
    assert out.splitlines()[:2] == ["baselines", "tests/check_llmperf.py::it_llmperf"]
    assert steps()[-1]["with"] == {"args": "./tests", **CHANGED}


def test_setup_cfg_can_still_be_read_as_setuptools_reads_it(init):
    write({"setup.cfg": "[tool:pytest]\n"})
    init(TINY)
    parser = configparser.ConfigParser()
    parser.read("setup.cfg")
    assert dict(parser["tool:pytest"]) == {"llmperf_baselines": "baselines"}


def test_an_inline_table_is_left_alone(init):
    text = '[tool]\npytest = { ini_options = { addopts = "-q" } }\n'
    write({"pyproject.toml": text})
    assert 'llmperf_tolerance = "5%"' in init(TINY).said
    assert Path("pyproject.toml").read_text() == text


@pytest.mark.parametrize(
    ("files", "folder"),
    [
        ({"pytest.ini": "[pytest]\nllmperf_baselines = .perf\n"}, ".perf"),
        ({"baselines/ppo.py": ""}, "llmperf-baselines"),
        ({"baselines/_environments/a.json": ""}, "baselines"),
        ({"pyproject.toml": APP}, "llmperf-baselines"),
        ({"pyproject.toml": APP, "src/app.py": ""}, "baselines"),
    ],
)
def test_baselines_go_where_they_do_no_harm(init, files, folder):
    write(files)
    assert f" {folder} && git commit" in init(TINY).commands[1]


def test_what_git_ignores_is_named(init):
    git("init")
    write({".gitignore": "*.json\nuv.lock\n", "pyproject.toml": APP, "uv.lock": LOCK})
    result = init(TINY)
    assert "git ignores baselines" in result.said
    assert installs() == ["uv sync --active --inexact"]
    assert "uv.lock" not in result.commands[1]


@pytest.mark.parametrize(
    ("files", "installer", "expected"),
    [
        ({}, "pip", [f"pip install {PINS}"]),
        ({}, "uv", [f"uv pip install --torch-backend=cpu {PINS}"]),
        (
            {"requirements.txt": "Transformers>=5\n", "requirements/dev.txt": "pytest", "apt-requirements.txt": "g++"},
            "pip",
            ["pip install torch==2.9.0", "pip install -r requirements.txt", "pip install -r requirements/dev.txt"],
        ),
        (
            {"pyproject.toml": APP + 'optional-dependencies.llm = ["torch"]\n[dependency-groups]\nt = ["pytest", {}]'},
            "pip",
            [f"pip install {rest}" for rest in ("transformers==5.1.0", "-e '.[llm]'", "--upgrade pip", "--group=t")],
        ),
        (
            {"pyproject.toml": f'{APP}optional-dependencies = {{ gpu = ["torch"], cpu = ["torch"] }}', "uv.lock": LOCK},
            "pip",
            ["uv sync --active --inexact --locked --extra=cpu"],
        ),
        (
            {"pyproject.toml": '[tool.poetry.group.llm.dependencies]\ntorch = "*"\n', "poetry.lock": LOCK},
            "uv",
            ["poetry install --no-root --with=llm"],
        ),
    ],
)
def test_the_workflow_installs_as_the_project_does(init, files, installer, expected):
    write(files)
    init(TINY, installer=installer)
    assert installs() == expected
    assert ("setup-uv" in steps()[1]["uses"]) == expected[0].startswith("uv")


def test_an_engine_that_needs_a_gpu_gets_no_torch_for_the_cpu(init):
    write({"model/config.json": json.dumps({"quantization_config": {"quant_method": "exl2"}})})
    assert "exllamav2 needs a GPU" in init("model", installer="uv").said
    assert installs() == ["uv pip install transformers==5.1.0"]


def test_a_project_in_a_subfolder_gets_a_workflow_at_the_top(init, here, monkeypatch):
    git("init")
    write({"pyproject.toml": "[tool.uv.workspace]\n", "uv.lock": LOCK, "my: apps/chat/pyproject.toml": APP})
    monkeypatch.chdir("my: apps/chat")
    assert "../../.github/workflows/llmperf-my-apps-chat.yml" in init(TINY).commands[1]
    *_, install, check = steps(here / ".github/workflows/llmperf-my-apps-chat.yml")
    assert install["working-directory"] == check["with"]["working-directory"] == "./my: apps/chat"
    assert "uv sync --active --inexact --locked --all-packages" in install["run"]
    assert marker()["model"] == TINY


def test_settings_that_a_monorepo_shares_are_not_hidden(init, here, monkeypatch):
    git("init")
    write({"pytest.ini": "", "chat/pyproject.toml": APP})
    monkeypatch.chdir("chat")
    assert init(TINY).commands[0].endswith("--llmperf-update tests")
    assert Path("pyproject.toml").read_text() == APP
    assert steps(here / ".github/workflows/llmperf-chat.yml")[-1]["with"] == {"args": "./chat/tests", **CHANGED}


def test_nothing_above_the_project_is_changed(init):
    write({"../pytest.ini": "[pytest]\n"})
    assert "wrote pytest.ini" in init(TINY).said
    assert Path("../pytest.ini").read_text() == "[pytest]\n"


@pytest.mark.parametrize(
    ("origin", "action"),
    [
        (ON_GITHUB, f"acme/perf@{COMMIT}"),
        (from_git("ssh://git@github.com/acme/all", subdirectory="perf"), f"acme/all/perf@{COMMIT}"),
        (from_git("file:///home/me/perf"), f"_OWNER_/pytest-llmperf@{COMMIT}"),
        ({"url": "file:///home/me/perf.whl"}, "_OWNER_/pytest-llmperf@main"),
        ({"url": "http://localhost:8000/perf.whl"}, "_OWNER_/pytest-llmperf@main"),
    ],
)
def test_the_action_comes_from_where_we_did(init, origin, action):
    said = init(TINY, origin=origin).said
    assert steps()[-1]["uses"] == action
    assert (f"In {WORKFLOW}, replace _OWNER_" in said) == ("_OWNER_" in action)
    assert "/home/me" not in Path(WORKFLOW).read_text()


def test_another_host_is_installed_from_by_its_address(init):
    init(TINY, origin=from_git("https://git.example.org/perf.git"))
    assert installs()[-1] == f"pip install 'pytest-llmperf @ git+https://git.example.org/perf.git@{COMMIT}'"
    assert steps()[-1]["run"] == CHECK


def test_a_wheel_in_the_repository_is_installed_from_there(init, here):
    write({"vendor/perf.whl": ""})
    git("init")
    git("add", ".")
    init(TINY, origin={"url": (here / "vendor/perf.whl").as_uri()})
    assert installs()[-1] == "pip install ./vendor/perf.whl"


def test_our_name_is_looked_up_only_in_the_users_index(init):
    assert "secret LLMPERF_INDEX_URL" in init(TINY, origin={}).said
    assert installs()[1].startswith('pip install --no-deps --index-url "${LLMPERF_INDEX_URL:?')


def test_a_project_that_lists_us_decides_the_release(init):
    write({"requirements.txt": "pytest-llmperf @ git+https://github.com/acme/perf\n"})
    assert "development dependencies" not in init(TINY).said
    assert steps()[-1]["with"] == {"install": "false", **CHANGED}


@pytest.mark.parametrize(
    "origin",
    [
        from_git("https://hunter2@github.com/acme/perf"),
        from_git("https://me:hunter2@git.example.org/perf"),
        {"url": "https://files.example.org/perf.whl?signature=hunter2"},
        {"url": "https://files.example.org/hunter2AbCdEfGhIjK/perf.whl"},
    ],
)
def test_no_credential_is_written_or_shown(init, origin):
    assert "hunter2" not in init(TINY, origin=origin).said + Path(WORKFLOW).read_text()
    assert steps()[-1].get("uses") or steps()[2]["env"] == {"LLMPERF_URL": "${{ secrets.LLMPERF_URL }}"}


@pytest.mark.parametrize("name", ["model.gguf", 'it\'s "{a}"\\\n${{ secrets.KEY }} #é.gguf'])
def test_a_gguf_file_stays_text_and_is_found_from_any_folder(init, here, name):
    write({f"models/{name}": ""})
    assert "git does not hold models/" in init(f"models/{name}").said
    assert marker()["model"] == here / "models" / name
    assert str(here) not in Path(TEST).read_text("utf-8")
    assert installs() == ["pip install llama-cpp-python==0.3.9"]


def test_one_of_several_gguf_files_must_be_picked(init):
    write({"../models/q4.gguf": "", "../models/q8.gguf": ""})
    assert "Pick one with --file=: q4.gguf, q8.gguf" in init("../models", exits=2).said
    init("../models", "--file=q8*")
    assert (marker()["model"], marker()["file"]) == (str(Path("../models").resolve()), "q8*")


@pytest.mark.engine("transformers")
@pytest.mark.parametrize(
    ("family", "architecture", "keywords"),
    [
        ("llama", "LlamaForCausalLM", {"prompt_tokens", "new_tokens"}),
        ("bert", "BertModel", {"prompt_tokens", "batch_size"}),
        ("whisper", "WhisperForConditionalGeneration", {"audio_s", "new_tokens"}),
    ],
)
def test_the_workload_fits_the_models_task(init, family, architecture, keywords):
    write({"model/config.json": json.dumps({"model_type": family, "architectures": [architecture], "vocab_size": 9})})
    init("model")
    assert set(marker()) == {"model", *keywords}


def test_without_a_model_it_takes_one_that_can_run_here(init, monkeypatch):
    def out_of_reach(_):
        raise InputError

    def chosen(**keywords):
        Path(TEST).unlink(missing_ok=True)
        return init(**keywords).said, marker()

    monkeypatch.setattr(checkpoints, "read_config", lambda _: {})
    assert chosen()[1]["model"] == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert chosen(missing=["transformers"])[1]["backend"] == "llama-cpp"
    monkeypatch.setattr(checkpoints, "read_config", out_of_reach)
    said, keywords = chosen()
    assert (keywords["model"], "cannot be fetched" in said) == (TINY, True)


@pytest.mark.parametrize(
    ("arguments", "files", "message"),
    [
        (["random:llama-tony"], {}, "Did you mean 'random:llama-tiny'?"),
        (["./no such folder"], {}, "no such file or folder"),
        (["gone.gguf"], {}, "no such file"),
        (["x" * 300], {}, "cannot be read"),
        ([""], {}, "model must be a hub id"),
        (["--file=a.gguf"], {}, "Name the MODEL too"),
        ([TINY], {"pyproject.toml": "[project"}, "pyproject.toml: not valid TOML"),
        ([TINY], {"pyproject.toml": "project = 3"}, "pyproject.toml: cannot be read"),
        ([TINY], {"tox.ini": "[tox]\nwhat\n"}, "tox.ini, line 2"),
        ([TINY], {"requirements.txt": "torch 2"}, "requirements.txt, line 1"),
        ([TINY], {"requirements-${{ secrets.KEY }}.txt": "torch"}, "A workflow cannot hold"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(init, arguments, files, message):
    write(files)
    assert message in init(*arguments, exits=2).said
    assert set(everything()) == set(files)


def test_a_missing_engine_is_named_with_its_install_command(init):
    assert "pip install transformers torch" in init(missing=["transformers", "llama-cpp"], exits=2).said
    assert everything() == {}


@pytest.mark.program("actionlint", install=LINTERS)
@pytest.mark.program("shellcheck", install=LINTERS)
def test_actionlint_passes_every_kind_of_workflow(init, here, monkeypatch):
    git("init")
    write({"pytest.ini": "", ".gitmodules": ""})
    installers = [{"requirements.txt": "pytest-llmperf"}, {"uv.lock": ""}, {"poetry.lock": ""}]
    origins = [ON_GITHUB, {}, {"url": "file:///a.whl"}, *(from_git(f"{kind}://a.test/b") for kind in ("ssh", "https"))]
    for number, (files, origin) in enumerate((files, origin) for files in installers for origin in origins):
        write(files | {"pyproject.toml": APP}, here / f"it's {number}")
        monkeypatch.chdir(here / f"it's {number}")
        init(TINY, origin=origin)
    workflows = list(here.glob(".github/workflows/*"))
    assert len(workflows) == len(installers) * len(origins)
    # As a local action, its inputs are checked too.
    shutil.copy(ROOT / "action.yml", here)
    for path in workflows:
        path.write_text(path.read_text().replace(f"acme/perf@{COMMIT}", "./"))
    subprocess.run(["actionlint"], cwd=here, check=True)
