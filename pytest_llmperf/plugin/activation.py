"""Registering the plugin objects that this process needs, once a flag has asked for measuring."""

import pytest

from pytest_llmperf.plugin.configuration import read_path, read_settings, read_shard
from pytest_llmperf.plugin.parent import benchmark_rows, head_start
from pytest_llmperf.plugin.parent.decisions import plan_of
from pytest_llmperf.plugin.parent.hooks import HandingBack, Parent
from pytest_llmperf.plugin.parent.sharding import Sharding
from pytest_llmperf.plugin.parent.summary import Summary
from pytest_llmperf.runner.baselines import Baselines
from pytest_llmperf.runner.results import RunResults
from pytest_llmperf.runner.settings import Settings


def activate(config: pytest.Config) -> None:
    settings = read_settings(config)
    register = config.pluginmanager.register
    if hasattr(config, "workerinput"):
        register(HandingBack(), "llmperf-handing-back")
    # These options run no test, and what they show comes from this process.
    elif not any(config.getoption(name, False) for name in ("collectonly", "setupplan")):
        _activate_run(config, settings)
    if shard := read_shard(config):
        register(Sharding(config, *shard), "llmperf-sharding")


def _activate_run(config: pytest.Config, settings: Settings) -> None:
    register, results = config.pluginmanager.register, RunResults(settings)
    plan, baselines = plan_of(config, settings), Baselines(settings)
    summary = Summary(config, settings, baselines, results, read_path(config, "json"))
    if not settings.in_process:
        register(Parent(config, plan, baselines, results), "llmperf-parent")
    elif settings.hosts:
        raise pytest.UsageError("--llmperf-in-process and --pdb measure on this host. Leave out --tx, or add -n 0.")
    elif config.getoption("dist", "no") != "no":
        raise pytest.UsageError("Under xdist, --llmperf-in-process would time several tests at once. Add -n 0.")
    else:
        from pytest_llmperf.plugin.parent.in_process import InProcess

        head_start.cancel(config)
        register(InProcess(config, plan, baselines, results), "llmperf-in-process")
    register(summary, "llmperf-summary")
    if benchmark_rows.asked_for(config):
        register(benchmark_rows.BenchmarkRows(results), "llmperf-benchmark-rows")
