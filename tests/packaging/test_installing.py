"""The package as a user gets it: built from a clean clone, and installed outside the checkout. Needs an index."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from uv import find_uv_bin

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
OLDER_NUMPY = "numpy==2.1.3"
JUNK = ["notes.txt", "pytest_llmperf/__pycache__/left.pyc", ".llmperf/runs/last.json", ".venv/pyvenv.cfg"]
# A wide tolerance and a tenfold slowdown, since this runs on the real clock of a busy machine.
USERS_TEST = """
import os
import time
from collections.abc import Iterator

from pytest_llmperf import LLMPerf, Result


def stream() -> Iterator[int]:
    time.sleep(float(os.environ["FIRST_S"]))
    yield 1


def test_chat(llmperf: LLMPerf) -> None:
    result: Result = llmperf.measure(stream, trials=3, warmup=0, tolerance="200%")
    result.assert_ttft(max_s=60)
"""
USERS_TYPES = """
import pytest_llmperf
from pytest_llmperf import Curve, LimitError, LLMPerf, Model, Models, Race


def test_all(llmperf: LLMPerf, llmperf_models: Models) -> None:
    model: Model = llmperf_models.load("random:llama-tiny", options={"dtype": "float32"})
    curve: Curve = llmperf.sweep(model, depths=range(0, 512, 128))
    race: Race = llmperf.compare({"a": model, "b": lambda: iter("abc")}, new_tokens=3)
    speeds: list[float | None] = [curve[0].tokens_per_second, race["a"].tokens_per_second]
    error: AssertionError = LimitError(speeds)
    # Strict mode refuses an ignore that is not needed, so these show that mistakes are caught.
    llmperf.assert_ttft(max_s="soon")  # type: ignore[arg-type]
    pytest_llmperf.Reslut  # type: ignore[attr-defined]
"""


def run(*command, cwd=None, exits=0, **variables):
    """With nothing of this checkout, or of the pytest that runs us, in its environment."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "PYTEST", "GITHUB"))}
    done = subprocess.run(command, cwd=cwd, env=kept | variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == exits, done.stdout + done.stderr
    return done.stdout


def install(folder, *requirements):
    if not folder.exists():
        run(find_uv_bin(), "venv", f"--python={sys.executable}", folder)
    run(find_uv_bin(), "pip", "install", f"--python={folder}", *requirements, cwd=folder)
    return folder / "bin"


def installed(folder):
    return run(find_uv_bin(), "pip", "freeze", f"--python={folder}").splitlines()


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The files that git would take, as they are now, and beside them what a working copy gathers."""
    folder = tmp_path_factory.mktemp("clone")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "The package"]):
        run(*git, *arguments, cwd=folder)
    for name in JUNK:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


@pytest.fixture(scope="module")
def built(clone, tmp_path_factory):
    """The wheel is built from the sdist."""
    folder = tmp_path_factory.mktemp("dist")
    run(find_uv_bin(), "build", f"--python={sys.executable}", f"--out-dir={folder}", cwd=clone)
    return {"wheel": next(folder.glob("*.whl")), "sdist": next(folder.glob("*.tar.gz")), "git": f"git+{clone.as_uri()}"}


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_it_records_passes_and_goes_red_with_no_engine(built, source, tmp_path):
    programs, project = install(tmp_path / "venv", built[source]), tmp_path / "project"
    assert not [line for line in installed(tmp_path / "venv") if line.startswith(("torch", "transformers"))]
    project.mkdir()
    (project / "test_chat.py").write_text(USERS_TEST)

    def verdict(flag, first_s, exits=0):
        flags = [flag, "--llmperf-processes=3", "--llmperf-json=run.json"]
        run(programs / "pytest", *flags, cwd=project, exits=exits, FIRST_S=first_s)
        return json.loads((project / "run.json").read_text())["tests"][0]["verdict"]

    assert verdict("--llmperf-update", "0.03") == "new"
    assert verdict("--llmperf", "0.03") == "pass"
    assert verdict("--llmperf", "0.3", exits=1) == "regressed"
    assert "test_chat" in run(programs / "llmperf", "report", "--markdown=/dev/stdout", cwd=project)


def test_the_wheel_holds_the_package_and_nothing_else(built, clone):
    names = [name for name in zipfile.ZipFile(built["wheel"]).namelist() if ".dist-info/" not in name]
    assert sorted(names) == sorted(run("git", "ls-files", "pytest_llmperf", cwd=clone).splitlines())
    assert {"pytest_llmperf/py.typed", "pytest_llmperf/report/page/templates/page.html"} <= set(names)


def test_the_sdist_holds_no_junk(built):
    with tarfile.open(built["sdist"]) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    tops = {name.partition("/")[0] for name in names}
    assert tops == {
        "pytest_llmperf",
        "docs",
        "pyproject.toml",
        "README.md",
        "CHANGELOG.md",
        "LICENSE",
        "PKG-INFO",
        ".gitignore",
    }
    assert not names & set(JUNK)


def test_the_installed_wheel_has_types_and_draws_the_page(built, tmp_path):
    programs = install(tmp_path / "venv", f"{built['wheel']}[report]")
    (tmp_path / "test_chat.py").write_text(USERS_TEST)
    (tmp_path / "test_types.py").write_text(USERS_TYPES)
    mypy = [sys.executable, "-m", "mypy", "--strict", f"--python-executable={programs / 'python'}"]
    assert "no issues found in 2 source files" in run(*mypy, "test_chat.py", "test_types.py", cwd=tmp_path)
    run(programs / "llmperf", "report", ROOT / "tests/promises/format-1/run.json", "--html=page.html", cwd=tmp_path)
    assert "test_staged" in (tmp_path / "page.html").read_text("utf-8")


def test_pip_leaves_an_older_numpy_alone(built, tmp_path):
    install(tmp_path / "venv", OLDER_NUMPY)
    run(sys.executable, "-m", "pip", f"--python={tmp_path / 'venv'}", "install", "--no-compile", built["wheel"])
    after = installed(tmp_path / "venv")
    assert OLDER_NUMPY in after
    assert [line for line in after if line.startswith("pytest-llmperf")]


@pytest.mark.engine("transformers")
def test_pip_would_change_nothing_that_is_installed_here(built, tmp_path):
    """A dry run, since a second copy of torch would take minutes."""
    pip = [sys.executable, "-m", "pip", "install", "--dry-run", "--quiet", "--report=-"]
    report = json.loads(run(*pip, f"{built['wheel']}[transformers]", cwd=tmp_path))
    assert all(map(importlib.metadata.version, ["torch", "transformers", "numpy"]))
    assert {each["metadata"]["name"] for each in report["install"]} <= {"pytest-llmperf"}
