"""`llmperf ab` on other hosts. Each builds both sides for its share of the tests."""

from collections.abc import Mapping
from dataclasses import replace

from msgspec import structs

from pytest_llmperf.environments.indexes import Indexes
from pytest_llmperf.runner.comparison import Comparison, comparable_tests
from pytest_llmperf.runner.hosts.dealing import Dealer
from pytest_llmperf.runner.hosts.host import Host
from pytest_llmperf.runner.hosts.host_job import named_side
from pytest_llmperf.runner.hosts.remote import RemoteHost
from pytest_llmperf.runner.loop import Loop, survey
from pytest_llmperf.runner.sides import Side, SideLog


def compare(loop: Loop, hosts: Mapping[RemoteHost, int], indexes: Indexes) -> Comparison:
    """The settings name the sides. With a `loop` that runs the old code always, the baselines are the old side."""
    settings, is_named = loop.plan.settings, loop.plan.old_code != "always"
    built: dict[Host, tuple[Side, Side | None]] = {}

    def with_sides(on_host: Loop) -> Loop:
        if on_host.host not in built:
            old = named_side(on_host, settings.against, settings.new_side, indexes) if is_named else None
            new = named_side(on_host, settings.new_side, settings.against, indexes) if is_named else on_host.side
            built[on_host.host] = new, old
        new, old = built[on_host.host]
        return replace(on_host, side=new, old=old)

    # Only the new side knows its tests, and only a host may be able to build it.
    first = next(iter(hosts))
    with first.blamed():
        first.lock()
        there = with_sides(first.seat(loop))
        suite, *of_old = survey(
            [there.side, *filter(None, [there.old])], structs.replace(there.job, survey=True), first
        )
        first.unlock()
        tests = comparable_tests(there.side, suite, there.old, *of_old)
    by_model = suite.by_model if suite else ()
    dealer = Dealer(replace(loop, job=structs.replace(loop.job, seed=suite and suite.seed)), hosts, by_model)
    ended = list(dealer.run(with_sides))
    new_log = SideLog.joined([new.log for new, _ in built.values()])
    for each in ended:
        if each.finished.lost:
            new_log.note(each.finished)
    return Comparison.of(ended, tests, SideLog.joined([old.log for _, old in built.values() if old]), new_log)
