"""xdist's `--tx`, which has other hosts measure."""

from collections.abc import Generator

from pytest_llmperf.plugin.grouping import TestPlan
from pytest_llmperf.runner.attempt import TestEnded
from pytest_llmperf.runner.loop import Loop


def run(loop: Loop, plan: TestPlan) -> Generator[TestEnded]:
    from pytest_llmperf.runner.hosts import connecting, dealing  # They need execnet, which comes with xdist.

    with connecting.connected(loop.plan.settings, loop.side.environment.folder, loop.say) as hosts:
        yield from dealing.Dealer(loop, hosts, plan["by_model"], plan["on_one_gpu"]).run()
