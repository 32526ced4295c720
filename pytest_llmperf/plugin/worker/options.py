"""A worker runs with the user's arguments, less all that belongs to the parent alone.

Options are reset after parsing, since they can also come from `addopts` and the environment, or in clusters (`-xn4`).
"""

import io
import os
import threading
from argparse import Namespace
from collections.abc import Generator
from typing import Any

import pytest

from pytest_llmperf.machine.startup.llmperf_audit import LIMITS

_PARENTS_ONLY: dict[str, object] = {
    # Which tests run, and when to stop.
    **dict.fromkeys(("lf", "failedfirst", "newfirst", "stepwise", "stepwise_skip", "stepwise_reset"), False),
    "maxfail": 0,
    # Folders that the worker would empty under the parent.
    "basetemp": None,
    "cacheclear": False,
    # Debuggers, and xdist.
    **dict.fromkeys(("usepdb", "trace", "distload", "looponfail"), False),
    "numprocesses": 0,
    "dist": "no",
    "tx": [],
    # Coverage skews the timing.
    "cov_source": [],
    "no_cov": True,
    # Reports, which the parent writes from the replay.
    **dict.fromkeys(("xmlpath", "htmlpath", "report_log", "pastebin", "debug", "allure_report_dir"), None),
    **dict.fromkeys(("benchmark_json", "benchmark_save", "benchmark_autosave", "benchmark_compare_fail"), None),
    "benchmark_compare": [],
    "benchmark_histogram": [],
    "json_report": False,
    "log_file_mode": "a",
}


class Quieted:
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        _reset(early_config.known_args_namespace)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        _reset(config.option)
        if LIMITS in os.environ:  # An old side may not write to the user's log.
            config.option.log_file = os.devnull
        return (yield)

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        plugins = config.pluginmanager
        # The parent alone remembers which tests failed.
        for name in ("lfplugin", "nfplugin"):
            if plugins.has_plugin(name):
                plugins.unregister(name=name)
        # Assertion rewriting needs a terminal reporter, so there still is one, and nobody reads it.
        terminal: Any = plugins.get_plugin("terminalreporter")
        if terminal is not None:
            plugins.unregister(terminal)
            plugins.register(type(terminal)(config, _Unread()), "terminalreporter")


class _Unread(io.TextIOBase):
    def write(self, text: str) -> int:
        # pytest-timeout's thread says here why it ends the process.
        if threading.current_thread() is not threading.main_thread():
            os.write(2, text.encode(errors="replace"))
        return len(text)


def _reset(options: Namespace) -> None:
    vars(options).update({name: value for name, value in _PARENTS_ONLY.items() if hasattr(options, name)})
    # What an engine prints as it crashes must reach the parent, and not die in a capture file.
    if getattr(options, "capture", None) == "fd":
        options.capture = "sys"
