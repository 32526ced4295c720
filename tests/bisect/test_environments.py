"""What a built environment holds, and where it comes from."""

import pytest

from pytest_llmperf.environments import specs, workspace
from pytest_llmperf.environments.builder import Environments
from pytest_llmperf.environments.distributions import Interpreter
from pytest_llmperf.environments.indexes import Indexes
from pytest_llmperf.environments.installer import InstallError
from pytest_llmperf.environments.requirement_files import Listed

VERSIONS = """
import importlib.metadata as m
names = sorted(each.name for each in m.distributions() if each.name.startswith("toy"))
print(*(f"{name}=={__import__(name.replace('-', '_')).VERSION}" for name in names))
"""


@pytest.fixture
def build(shop, monkeypatch):
    """Returns what Python code prints in the environment of a SPEC."""
    for name, value in shop.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(shop.path)

    def run(*words, code=VERSIONS):
        indexes = Indexes()
        spec = specs.parse(words, indexes)
        with workspace.opened() as folders:
            environments = Environments(Interpreter.at(str(shop.python)), folders, indexes, print)
            packages = environments.asked_for(spec.requirements, spec.files[0] if spec.files else Listed(), ())
            ended = shop.run(environments.python_with(packages), "-c", code)
        return (ended.stdout + ended.stderr).strip()

    return run


@pytest.mark.parametrize("torch", ["2", "2+cpu"])
def test_needs_are_resolved_and_a_build_that_no_index_has_is_reused(shop, build, torch):
    shop.history("toy-hub", 0, 0, 0)
    shop.history("toy-other", 0, 0)
    shop.release("toy-torch", "3")
    shop.release("toy-engine", "1", needs=["toy-hub<3", "toy-torch>=2", "toy-other"])
    shop.release("toy-engine", "2", needs=["toy-hub>=3", "toy-torch>=2", "toy-other"])
    own_build = shop.release("toy-torch", torch)
    shop.install("toy-engine==2", "toy-hub==3", "toy-other==1", f"toy-torch=={torch}")
    own_build.unlink()

    assert build("toy-engine==1") == f"toy-engine==1 toy-hub==2 toy-other==1 toy-torch=={torch}"


def test_an_installed_build_is_not_replaced_by_the_indexs_of_that_version(shop, build):
    shop.history("toy-hub", 0)
    shop.release("toy-engine", "1", needs=["toy-llama", "toy-hub"])
    shop.release("toy-llama", "1", code="BUILD = 'cuda'")
    shop.install("toy-llama==1")
    shop.release("toy-llama", "1", code="BUILD = 'plain'", needs=["toy-missing"])

    assert build("toy-engine==1", "toy-llama==1", code="import toy_llama; print(toy_llama.BUILD)") == "cuda"


def test_nothing_of_the_installed_release_shows_through_a_shared_folder(shop, build):
    shop.release("toy-a", "1", files={"space/old.py": ""})
    shop.release("toy-a", "2", files={"space/new.py": ""})
    shop.release("toy-b", "1", files={"space/other.py": ""})
    shop.install("toy-a==2", "toy-b==1")

    listing = "import pkgutil, space; print(*(each.name for each in pkgutil.iter_modules(space.__path__)))"
    assert build("toy-a==1", code=listing) == "old other"


def test_the_users_project_stays_importable_whatever_it_pins(shop, build):
    shop.history("toy-engine", 0, 0)
    shop.install("toy-engine==2")
    shop.install_project(needs=["toy-engine==2"])
    (shop.path / "src/app.py").write_text("from toy_engine import VERSION")

    assert build("toy-engine==1", code="import app; print(app.VERSION)") == "1"


def test_a_wheel_that_was_built_again_is_not_taken_from_the_cache(shop, build):
    for cost in (1, 2):
        shop.release("toy-engine", "1", cost)
        assert build("toy-engine==1", code="import toy_engine; print(toy_engine.COST)") == str(cost)


def test_a_lock_brings_only_what_is_installed_or_needed(shop, build):
    shop.history("toy-hub", 0, 0)
    shop.history("toy-docs", 0)
    shop.release("toy-engine", "1", needs=["toy-hub"])
    shop.release("toy-engine", "2")
    shop.install("toy-engine==2")
    names = ("toy-engine", "toy-hub", "toy-docs")
    (shop.path / "uv.lock").write_text("".join(f'[[package]]\nname = "{name}"\nversion = "1"\n' for name in names))

    assert build("uv.lock") == "toy-engine==1 toy-hub==1"


def test_requirements_that_contradict_each_other_are_refused(shop, build):
    shop.history("toy-hub", 0, 0)
    shop.release("toy-engine", "1", needs=["toy-hub<2"])

    with pytest.raises(InstallError, match=r"cannot be met: Because .*toy-engine==1 depends on toy-hub<2"):
        build("toy-engine==1", "toy-hub==2")


BACKEND = """
import shutil
def build_wheel(folder, *_, **__):
    return shutil.copy("toy_engine-1-py3-none-any.whl", folder).rpartition("/")[2]
"""


@pytest.mark.parametrize(
    "text",
    [
        '[[package]]\nname = "toy-engine"\nversion = "1"\nsource = {{ git = "{url}?subdirectory=pkg#{commit}" }}',
        "git+{url}@{commit}#subdirectory=pkg",
    ],
)
def test_another_commit_of_the_installed_version_is_built(shop, build, text):
    (package := shop.path / "pkg").mkdir()
    (package / "backend.py").write_text(BACKEND)
    (package / "pyproject.toml").write_text('[build-system]\nrequires=[]\nbuild-backend="backend"\nbackend-path=["."]')
    shop.release("toy-engine", "1", 1).rename(package / "toy_engine-1-py3-none-any.whl")
    (shop.path / "old.lock").write_text(text.format(url=shop.path.as_uri(), commit=shop.commit("Old")))
    shop.release("toy-engine", "1", 2)
    shop.install("toy-engine==1")

    assert build("old.lock", code="import toy_engine; print(toy_engine.COST)") == "1"


@pytest.mark.parametrize(
    "origin",
    [
        '"url": "https://host.invalid/a", "vcs_info": {"vcs": "git"}',
        '"url": "file:///fork", "dir_info": {"editable": true}',
    ],
)
def test_a_fork_of_the_same_version_does_not_stand_in_for_the_release(shop, build, origin):
    shop.release("toy-engine", "1", 2)
    shop.install("toy-engine==1")
    (info,) = shop.folder.glob("venv/lib/*/site-packages/toy_engine-1.dist-info")
    (info / "direct_url.json").write_text(f"{{{origin}}}")
    shop.release("toy-engine", "1", 1)
    (shop.path / "old.txt").write_text("toy-engine==1")

    assert build("old.txt", code="import toy_engine; print(toy_engine.COST)") == "1"


def test_a_locked_wheel_is_not_looked_for_by_name(shop, build):
    shop.history("toy-engine", 0, 0)
    shop.install("toy-engine==2")
    shop.release("toy-engine", "1", needs=["toy-hub"])
    wheel = shop.release("toy-hub", "1", 7).rename(shop.path / "toy_hub-1-py3-none-any.whl")
    shop.release("toy-hub", "1")
    lock(shop, ("toy-engine", "1", ""), ("toy-hub", "1", f'path = "{wheel.name}"'))

    assert build("uv.lock", code="import toy_hub; print(toy_hub.COST)") == "7"
    wheel.unlink()
    with pytest.raises(InstallError, match="toy-hub cannot be installed"):
        build("uv.lock")


def lock(shop, *entries):
    table = '[[package]]\nname = "{}"\nversion = "{}"\nsource = {{ {} }}\n'
    (shop.path / "uv.lock").write_text("".join(table.format(*entry) for entry in entries))


@pytest.fixture
def builds(shop, build, monkeypatch):
    """2+cu128 is installed, and each build of release 1 has an index of its own."""
    shop.release("toy-torch", "2+cu128")
    shop.install("toy-torch==2+cu128")
    for label in ("cpu", "cu128", "rocm"):
        (page := shop.folder / label / "toy-torch").mkdir(parents=True)
        wheel = shop.release("toy-torch", f"1+{label}")
        wheel.rename(page / wheel.name)
        (page / "index.html").write_text(f'<a href="{wheel.name}">{wheel.name}</a>')
    (shop.folder / "empty").mkdir()
    monkeypatch.setenv("PIP_INDEX_URL", (shop.folder / "empty").as_uri())
    for name in ("PIP_NO_INDEX", "UV_NO_CONFIG"):
        monkeypatch.delenv(name)
    return {label: (shop.folder / label).as_uri() for label in ("cpu", "cu128", "rocm")}


def test_a_lock_gives_the_installed_kind_of_build_from_its_own_index(shop, build, builds):
    entries = {label: ("toy-torch", f"1+{label}", f'registry = "{url}"') for label, url in builds.items()}
    lock(shop, *entries.values())
    assert build("uv.lock") == "toy-torch==1+cu128"

    lock(shop, entries["cpu"], entries["rocm"])
    with pytest.raises(InstallError, match="No listed build of toy-torch is like the installed"):
        build("uv.lock")


def test_a_lock_brings_its_folder_of_wheels(shop, build, builds):
    lock(shop, ("toy-torch", "1+cu128", 'registry = "../cu128/toy-torch"'))
    assert build("uv.lock") == "toy-torch==1+cu128"


def test_a_release_is_of_the_installed_kind_of_build(shop, build, builds):
    def offer(*labels):
        sources = ", ".join(f'{{ index = "{label}", extra = "{label}" }}' for label in labels)
        indexes = ", ".join(f'{{ name = "{label}", url = "{builds[label]}", explicit = true }}' for label in labels)
        (shop.path / "pyproject.toml").write_text(f"[tool.uv]\nsources.toy-torch = [{sources}]\nindex = [{indexes}]")

    offer("cpu", "cu128", "rocm")
    assert build("toy-torch==1") == "toy-torch==1+cu128"

    offer("cpu")
    with pytest.raises(InstallError, match=r"another kind of build.*ask for toy-torch==1\+cpu"):
        build("toy-torch==1")
    assert build("toy-torch==1+cpu") == "toy-torch==1+cpu"
