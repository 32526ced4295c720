"""Which index an unasked fetch keeps to, and which uv asks it. Each index is a folder."""

import os
import shlex
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from pytest_llmperf.environments import recorded_packages, workspace
from pytest_llmperf.environments.builder import Environments
from pytest_llmperf.environments.distributions import Interpreter
from pytest_llmperf.environments.indexes import Indexes
from pytest_llmperf.environments.installer import Installer, InstallError
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import Source
from pytest_llmperf.records.verdicts import PackageChange

NAMESAKE = "# A namesake"


@pytest.fixture(autouse=True)
def settings(shop, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    for name, value in shop.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(shop.path)


@pytest.fixture
def fetch(shop, monkeypatch):
    """With release 2 installed, returns the code of release 1. Each variable gets an index of the releases given."""
    shop.release("toy-engine", "2")
    shop.install("toy-engine==2")
    for name in ("PIP_NO_INDEX", "PIP_FIND_LINKS"):
        monkeypatch.delenv(name)

    def run(**variables):
        for variable, releases in variables.items():
            page = shop.folder / variable / "toy-engine"
            page.mkdir(parents=True)
            wheels = [shop.release("toy-engine", version, code=code) for version, code in releases.items()]
            names = [each.rename(page / each.name).name for each in wheels]
            (page / "index.html").write_text("".join(f'<a href="{name}">{name}</a>' for name in names))
            monkeypatch.setenv(variable, page.parent.as_uri())
        indexes = Indexes(wheels_only=True)
        with workspace.opened() as folders:
            environments = Environments(Interpreter.at(str(shop.python)), folders, indexes, print)
            recorded_packages.unasked(environments, indexes, [PackageChange("toy-engine", "1", "2")], Source())
            return (environments.catalogue.get("toy-engine", "1").site / "toy_engine/__init__.py").read_text()

    return run


@pytest.mark.parametrize("other", [{"0.5": ""}, {"2": ""}, {"1": NAMESAKE}, {"1": NAMESAKE, "2": NAMESAKE}])
@pytest.mark.parametrize("order", [1, -1])
def test_of_pips_indexes_the_one_with_the_installed_files_is_kept_to(fetch, other, order):
    main, extra = [{"1": "# Ours", "2": ""}, other][::order]

    assert fetch(PIP_INDEX_URL=main, PIP_EXTRA_INDEX_URL=extra).startswith("# Ours")


def test_a_release_that_only_a_namesake_has_is_not_fetched(fetch):
    with pytest.raises(InputError, match="it has no wheel there"):
        fetch(PIP_INDEX_URL={"1": NAMESAKE, "2": NAMESAKE}, PIP_EXTRA_INDEX_URL={"2": ""})


def test_an_index_that_uvs_own_settings_hide_is_not_asked(fetch):
    with pytest.raises(InputError, match="could not be fetched"):
        fetch(UV_DEFAULT_INDEX={"1": "", "2": ""}, UV_INDEX={"0.5": ""})


@pytest.fixture
def wants_another_uv(shop, monkeypatch):
    monkeypatch.delenv("UV_NO_CONFIG")
    (shop.path / "pyproject.toml").write_text('[tool.uv]\nrequired-version = "==0.0.1"')
    shop.release("toy-engine", "1")
    monkeypatch.setenv("PATH", os.pathsep.join([str(Path(find_uv_bin()).parent), str(shop.folder)]))
    return Installer(sys.executable, Indexes(), shop.folder)


def test_the_uv_on_the_path_that_fits_the_project_is_used(shop, wants_another_uv):
    (shop.folder / "uv").write_text(f'#!/bin/sh\nexec {shlex.quote(find_uv_bin())} --no-config "$@"')
    (shop.folder / "uv").chmod(0o755)

    assert wants_another_uv.offers("toy-engine", "1")


def test_with_no_uv_that_fits(wants_another_uv):
    with pytest.raises(InstallError, match=r"Required uv version `==0\.0\.1`.*Put a uv that fits on PATH"):
        wants_another_uv.offers("toy-engine", "1")
