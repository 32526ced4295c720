"""A repository that git refuses, as it does one that another user owns."""

import pytest

from pytest_llmperf.environments import checkouts
from pytest_llmperf.environments.recorded_code import RecordedCode
from pytest_llmperf.environments.workspace import Workspace
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import Source

GITS_WORDS = r"git says: detected dubious ownership .* `git config --global --add safe\.directory \S+`\.$"


@pytest.fixture(autouse=True)
def of_another_user(project, monkeypatch):
    (project.path / "app.py").touch()
    project.commit()
    for name in ("GIT_TEST_ASSUME_DIFFERENT_OWNER", "GIT_CONFIG_NOSYSTEM"):
        monkeypatch.setenv(name, "1")


def test_looking_for_the_code_of_a_baseline(project, tmp_path):
    code = RecordedCode(project.path, Workspace(tmp_path, tmp_path), print, is_built=False)

    with pytest.raises(InputError, match=f"app.py changed, and {GITS_WORDS}"):
        code.find(None, Source({"app.py": "then"}), Source({"app.py": "now"}))


def test_looking_for_a_commit():
    with pytest.raises(InputError, match=GITS_WORDS):
        checkouts.working_tree()
