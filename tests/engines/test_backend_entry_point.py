import os
import subprocess
import sys

import pytest
import toy_backend
from engine_cases import generate

from pytest_llmperf.backends import InputError, ModelSpec
from support import manual


def test_backend_of_another_package_loads_and_wraps(install_backends, pool):
    install_backends(toy="toy_backend:ENTRY")
    for slot in (pool.load(ModelSpec("any", "toy")), pool.wrap(toy_backend.Counter(), None)):
        assert generate(pool.engine(slot), [7], 3) == [8, 9, 10]
        pool.unload(slot)


def test_misspelt_backend_suggests_one_that_is_plugged_in(install_backends, pool):
    install_backends(toy="toy_backend:ENTRY")
    with pytest.raises(InputError, match="Did you mean 'toy'"):
        pool.load(ModelSpec("any", "toys"))


def test_random_models_need_a_format(install_backends, pool):
    install_backends(toy="toy_backend:ENTRY")
    with pytest.raises(InputError, match="has no random: models"):
        pool.load(ModelSpec("random:llama-tiny", "toy"))


@pytest.mark.parametrize(("name", "target"), [("toy", "toy_backend"), ("other", "toy_backend:ENTRY")])
def test_entry_point_must_name_its_entry(install_backends, pool, name, target):
    install_backends(**{name: target})
    with pytest.raises(InputError, match=f"'{name} = {target}' must name"):
        pool.load(ModelSpec("any", name))


def test_object_of_no_backend_is_refused(pool):
    with pytest.raises(InputError, match="one of the backends, not a dict"):
        pool.wrap({}, None)


def test_backend_in_the_manual_works(install_backends, pytester, monkeypatch):
    site = install_backends(echo="echo_backend:ENTRY")
    (site / "echo_backend.py").write_text(manual.examples("architecture.md")[0])
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    pytester.makepyfile(
        """
        def test_echo(llmperf, llmperf_models):
            result = llmperf.measure(llmperf_models.load("any", backend="echo"), prompt="Hi", new_tokens=5, trials=3)
            assert len(result.token_times_s) == 5
        """
    )
    pytester.runpytest_subprocess("--llmperf").assert_outcomes(passed=1)


def test_public_names_import_no_engine():
    code = "import sys, pytest_llmperf.backends.pool; print({'torch', 'transformers', 'llama_cpp'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "set()\n"
