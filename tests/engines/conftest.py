import awq_on_cpu
import pytest

from pytest_llmperf.backends.pool import Pool


@pytest.fixture
def said():
    """The pool's progress messages."""
    return []


@pytest.fixture
def pool(said):
    return Pool(said.append)


@pytest.fixture(scope="module")
def case(request):
    """Parametrize it indirectly, with `engine_cases.params()`."""
    with pytest.MonkeyPatch.context() as patch:
        if (request.param.backend, request.param.device) == ("autoawq", "cpu"):
            awq_on_cpu.apply(patch)
        yield request.param


@pytest.fixture
def install_backends(tmp_path, monkeypatch):
    """Puts a distribution with these entry points on sys.path, and returns its folder."""

    def install(**entry_points):
        info = tmp_path / "site" / "toy-1.0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: toy\nVersion: 1.0\n")
        lines = (f"{name} = {target}\n" for name, target in entry_points.items())
        (info / "entry_points.txt").write_text("[pytest_llmperf.backends]\n" + "".join(lines))
        monkeypatch.syspath_prepend(info.parent)
        return info.parent

    return install
