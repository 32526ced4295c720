"""AutoAWQ's own CPU path needs an Intel extension that is no longer released. This selects its plain torch code.

It is also a pytest plugin, for the runs that the tests start.
"""

import pytest


def apply(patch: pytest.MonkeyPatch) -> None:
    patch.setattr("awq.models.base.get_best_device", lambda: "mps")
    patch.setattr("awq.modules.linear.gemm.TRITON_AVAILABLE", False)


@pytest.fixture(autouse=True)
def _awq_on_cpu(monkeypatch: pytest.MonkeyPatch) -> None:
    apply(monkeypatch)
