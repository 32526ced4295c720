"""The first worker imports torch while the parent collects. A small package stands in for it."""

import pytest

from support.processes import is_running

TORCH = """
import os
from torch import _part
SETTING = os.environ.get("SETTING")
print(os.getpid(), file=open("imports", "a"))
def __getattr__(name):
    from unittest.mock import MagicMock
    return MagicMock(**{"is_initialized.return_value": False, "mps.is_available.return_value": False})
"""
SUITE = """
    import sys, time
    from pathlib import Path
    os.environ["SETTING"] = "before"
    import torch
    {after_import}
    print(os.getpid(), file=open("collections", "a"))
    def test_ordinary():
        for _ in range(1500):
            if len(Path("imports").read_text().split()) == 2:
                break
            time.sleep(0.02)
        assert len(Path("imports").read_text().split()) == 2
        assert len(Path("collections").read_text().split()) == 1
    def test_chat(llmperf):
        assert torch.SETTING == "before"
        Path("measured_in").write_text(str(os.getpid()))
        del sys.modules["torch"]
        llmperf.measure(stream)
"""


@pytest.fixture
def importers(project):
    (project.path / "torch").mkdir()
    (project.path / "torch/__init__.py").write_text(TORCH)
    (project.path / "torch/_part.py").touch()
    return (project.path / "imports").read_text


def test_the_worker_that_measures_has_imported_torch_early_and_none_of_the_users_code(project, importers):
    project.write(SUITE.format(after_import=""))
    project.check().assert_outcomes(passed=2)
    assert len(importers().split()) == 2
    assert (project.path / "measured_in").read_text() in importers().split()


@pytest.mark.parametrize("change", ["os.environ['OTHER'] = '1'", "sys.modules['flash_attn'] = None"])
def test_a_worker_that_missed_a_setting_is_replaced(project, importers, change):
    project.write(SUITE.format(after_import=change))
    project.check().assert_outcomes(passed=2)
    assert importers().split()[2:] == [(project.path / "measured_in").read_text()]


def test_a_worker_that_is_not_needed_is_not_left_behind(project, importers):
    project.write(SUITE.format(after_import="") + "    def test_fails():\n        assert False\n")
    project.check("-x", "-W", "error::pytest.PytestUnraisableExceptionWarning").assert_outcomes(passed=1, failed=1)
    assert not any(is_running(int(pid)) for pid in importers().split())


@pytest.mark.parametrize(("dont_write", "in_the_cache"), [("1", True), ("", False)])
def test_torch_is_compiled_once_where_its_bytecode_is_not_kept(project, importers, tmp_path, dont_write, in_the_cache):
    project.write("""
        def test_chat(llmperf):
            import sys, torch
            del sys.modules["torch"]
            llmperf.measure(stream)
    """)
    project.check(PYTHONDONTWRITEBYTECODE=dont_write, XDG_CACHE_HOME=tmp_path).assert_outcomes(passed=1)
    assert any(tmp_path.rglob("torch/_part.*.pyc")) == in_the_cache
    assert (project.path / "torch/__pycache__").exists() != in_the_cache
