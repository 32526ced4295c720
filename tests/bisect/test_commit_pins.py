"""The pins that `git:REF` and `bisect --git-step` take from a commit. toy-engine 2 is installed."""

import pytest

from pytest_llmperf.environments import specs, workspace
from pytest_llmperf.environments.builder import Environments
from pytest_llmperf.environments.distributions import Interpreter
from pytest_llmperf.environments.from_specs import SpecBuilder
from pytest_llmperf.environments.indexes import Indexes
from pytest_llmperf.records.errors import InputError

PROJECT = '[project]\nname = "app"\ndependencies = ["%s"]'
POETRY = '[tool.poetry.dependencies]\npython = "^3.10"\ntoy-engine = %s'
LOCK = '[[package]]\nname = "toy-engine"\nversion = "%s"'
BUMP = "toy-engine==1", "toy-engine==2"


@pytest.fixture(autouse=True)
def engine(shop):
    shop.history("toy-engine", 0, 9, 9)
    shop.install("toy-engine==2")


def commit_each(shop, files):
    """`files` has each one's text in each commit. `None` is no file."""
    for texts in zip(*files.values(), strict=True):
        for name, text in zip(files, texts, strict=True):
            (shop.path / name).parent.mkdir(exist_ok=True)
            (shop.path / name).unlink(missing_ok=True) if text is None else (shop.path / name).write_text(text)
        shop.commit("Any")


@pytest.fixture
def old_side(shop, monkeypatch):
    """Returns the toys in the environment of a SPEC."""
    for name, value in shop.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(shop.path)

    def build(files, words=("git:HEAD~1",), other=()):
        commit_each(shop, files)
        indexes = Indexes()
        with workspace.opened() as folders:
            builder = SpecBuilder(folders, indexes, print)
            builder.environments = Environments(Interpreter.at(str(shop.python)), folders, indexes, print)
            python = builder.build(specs.parse(words, indexes), specs.parse(other, indexes)).command[0]
            found = Interpreter.at(python).distributions
            return " ".join(f"{name[4:]}{found[name].version}" for name in sorted(found) if name.startswith("toy-"))

    return build


def both(template, texts=BUMP):
    return [template % each for each in texts]


@pytest.mark.parametrize(
    "files",
    [
        {"pyproject.toml": both(PROJECT)},
        {"pyproject.toml": both('[project.optional-dependencies]\ngpu = ["%s"]')},
        {"pyproject.toml": both('[dependency-groups]\ndev = [{include-group = "a"}, "%s"]')},
        {"pyproject.toml": both('[tool.uv]\noverride-dependencies = ["%s"]')},
        {"pyproject.toml": both(PROJECT, ["toy-engine<2", "toy-engine>=2"])},
        {"pyproject.toml": both(PROJECT, ["toy-engine>=1", "toy-engine>=2"])},
        {"pyproject.toml": both(POETRY, ['"^1.0"', '{version = "^2.0"}'])},
        {"pyproject.toml": both(POETRY, ['"~0.9 || ~1.0"', '"2"'])},
        {"Pipfile": both('[packages]\ntoy-engine = "==%s"', "12")},
        {"setup.cfg": both("[options]\ninstall_requires =\n  %s  # why\n  pytest")},
        {"setup.py": both("setup(name='app', install_requires=['%s'])")},
        {"requirements/prod.txt": BUMP},
        {"constraints.txt": BUMP, "requirements.txt": ["toy-engine<9", "toy-engine<8"]},
        {"docker/pins.txt": BUMP},
        {"requirements.txt": [BUMP[0], None], "pyproject.toml": [None, PROJECT % BUMP[1]]},
        {"requirements.txt": BUMP, "requirements-next.txt": ["toy-engine==2", "toy-engine==2"]},
        {"requirements.txt": BUMP, "requirements/oldest.txt": ["toy-engine==0.1", "toy-engine==0.2"]},
        {"requirements.txt": BUMP, "uv.lock": both(LOCK, "22"), "apt-requirements.txt": ["g++ make"] * 2},
    ],
    ids=lambda files: "+".join(files),
)
def test_a_bump_is_undone(old_side, files):
    assert old_side(files) == "engine1"


@pytest.mark.parametrize(
    "files",
    [
        {"pyproject.toml": both(PROJECT, ["toy-engine>=0.5", "toy-engine>=1"])},
        {"pyproject.toml": both(PROJECT, ["toy-engine>=1", "toy-engine>=2"]), "uv.lock": both(LOCK, "22")},
        {"pyproject.toml": [None, PROJECT % BUMP[1]]},
        {"pyproject.toml": ['[project.optional-dependencies]\ndocs = ["absent==1"]', "[project]"]},
        {"requirements-docs.txt": ["pytest\nabsent==1", "pytest\nabsent==2"]},
        {"examples/requirements.txt": ["toy-engine==0.1", "toy-engine==1"]},
        {"words.txt": ["absent\ntoy-engine", "Two words"]},
        {"environment.yml": ["name: a\n- python=3.11", "name: b\n- python=3.11  # Not 3.12"]},
    ],
    ids=lambda files: "+".join(files),
)
def test_a_change_that_is_no_bump_here_changes_nothing(old_side, files):
    assert old_side(files) == "engine2"


def test_a_dropped_package_comes_back_and_an_added_one_goes(shop, old_side):
    shop.history("toy-kernels", 0, 0)
    locks = [(LOCK % 1).replace("engine", "kernels"), LOCK % 2]

    assert old_side({"pyproject.toml": both(PROJECT, ["toy-kernels", "toy-engine"]), "uv.lock": locks}) == "kernels1"


@pytest.mark.parametrize(
    ("files", "error"),
    [
        ({"setup.cfg": both("[options]\ninstall_requires = toy-engine==%s", "02")}, "toy-engine 0 cannot be installed"),
        ({"requirements.txt": both("toy-engine==%s", "23")}, "moved on from toy-engine 2, which is still installed"),
        ({"requirements.txt": ["toy-engine", "toy-engine @ file:///fork.zip"]}, "give toy-engine==VERSION"),
        ({"pyproject.toml": ["[project", PROJECT % BUMP[1]]}, "pyproject.toml: its dependencies cannot be read"),
        ({"environment.yml": both("dependencies:\n- toy-engine=%s", "12")}, "its pins cannot be applied"),
    ],
)
def test_a_pin_that_cannot_be_applied_is_refused(old_side, files, error):
    with pytest.raises(InputError, match=error):
        old_side(files)


def test_a_spec_overrules_the_commit(old_side):
    assert old_side({"requirements.txt": both("toy-engine==%s", "23")}, ["git:HEAD~1", BUMP[0]]) == "engine1"


def test_of_two_commits_each_gets_its_pin_whatever_is_installed(old_side):
    assert (
        old_side({"pyproject.toml": both(PROJECT % "toy-engine==%s", "23")}, ["git:HEAD"], ["git:HEAD~1"]) == "engine3"
    )


def test_a_slower_pin_is_red(shop):
    commit_each(shop, {"pyproject.toml": both(PROJECT), "requirements/prod.txt": BUMP})

    ended = shop.llmperf("ab", "--old", "git:HEAD~1")

    assert (ended.returncode, ended.json["tests"][0]["verdict"]) == (1, "regressed")


@pytest.mark.slow
@pytest.mark.parametrize("stored", [False, True])
def test_a_step_of_git_bisect_runs_the_checkouts_pin(shop, stored):
    shop.install(BUMP[0])
    flags = [f"--llmperf-baselines={shop.folder / 'reference'}"] * stored
    if stored:
        shop.record(*flags)
    commit_each(shop, {"pyproject.toml": both(PROJECT, ["toy-engine<2", "toy-engine>=2", "toy-engine>=2.0"])})
    shop.git("bisect", "start", "HEAD", "HEAD~2")

    assert shop.llmperf("bisect", "--git-step", *flags).returncode == 1
