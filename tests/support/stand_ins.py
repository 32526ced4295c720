"""A plugin for two quick looks at a project: what its tests do, and which of them would be measured."""

from types import SimpleNamespace

import pytest

from pytest_llmperf.plugin.parent.hooks import Parent


def pytest_configure(config):
    if config.pluginmanager.has_plugin("llmperf"):
        Parent._measure = lambda *_: None
    else:
        config.pluginmanager.register(_Unmeasured())


class _Unmeasured:
    @pytest.fixture
    def llmperf(self, request):
        return SimpleNamespace(measure=lambda call: print(f"\n{request.node.name} gave {call()!r}"))
