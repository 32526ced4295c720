"""xdist's `--tx`, which has other hosts measure."""

import os
import re
import shlex
from collections.abc import Generator
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from msgspec import structs

from pytest_llmperf.plugin.grouping import TestPlan
from pytest_llmperf.runner.attempt import TestEnded
from pytest_llmperf.runner.loop import Loop

_THIS_HOST = re.compile(r"(\d+\*)?popen")


def specs(config: pytest.Config) -> list[str]:
    """None where they are only what `-n` stands for. They are read as given, since `-n` overwrites the option."""
    given = vars(config.known_args_namespace)
    named = [] if given.get("numprocesses") == 0 else given.get("tx") or []
    return [] if all(map(_THIS_HOST.fullmatch, named)) else list(named)


def run(config: pytest.Config, loop: Loop, plan: TestPlan) -> Generator[TestEnded]:
    from pytest_llmperf.runner.hosts import connecting, dealing  # They need execnet, which comes with xdist.
    from pytest_llmperf.runner.hosts.project import RemoteProject

    baselines = Path(loop.plan.settings.baselines)
    project = RemoteProject.at(config.invocation_params.dir, config.rootpath, config.inipath, baselines)
    connect = partial(connecting.connected, specs(config), config.getoption("px", []), project)
    # No variable reaches a host, and this one holds arguments.
    job = structs.replace(loop.job, args=(*shlex.split(os.environ.get("PYTEST_ADDOPTS", "")), *loop.job.args))
    return dealing.Dealer(replace(loop, job=job), plan["by_model"], plan["on_one_gpu"]).run(connect)
