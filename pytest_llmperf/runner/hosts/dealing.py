"""Tests on several hosts at once. A test has all of its processes on one, since times of two cannot be pooled."""

import queue
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from msgspec import structs

from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.units import counted
from pytest_llmperf.runner.attempt import TestEnded
from pytest_llmperf.runner.hosts.host import HostLostError
from pytest_llmperf.runner.hosts.host_job import take_turn, with_old_side
from pytest_llmperf.runner.hosts.remote import RemoteHost
from pytest_llmperf.runner.loop import Loop
from pytest_llmperf.runner.messages import Finished, Notice, Started
from pytest_llmperf.runner.progress import Progress
from pytest_llmperf.runner.settings import Settings
from pytest_llmperf.runner.splitting import split_tests
from pytest_llmperf.runner.worker_process import Output
from pytest_llmperf.store.baseline_folder import Store

Groups = Sequence[Sequence[str]]


class Dealer:
    """Runs a copy of the loop for each host, in a thread. Their events come back to this thread through a queue."""

    def __init__(self, loop: Loop, hosts: Mapping[RemoteHost, int], by_model: Groups, on_one_gpu: Groups = ()) -> None:
        self._loop, self._hosts, self._by_model, self._on_one_gpu = loop, dict(hosts), by_model, on_one_gpu
        self._events = queue.SimpleQueue[Notice | Progress | Output | TestEnded | Future[None]]()
        self._left = {test_id for group in by_model for test_id in group}
        self._shares: dict[Future[None], tuple[RemoteHost, list[str]]] = {}
        self._latest: dict[RemoteHost, Progress] = {}

    def run(self, with_sides: Callable[[Loop], Loop] = with_old_side) -> Generator[TestEnded]:
        """`with_sides` builds the sides for a host's loop, while that host's locks are held."""
        self._with_sides = with_sides
        for host in self._hosts:
            host.tell = self._events.put
        with ExitStack() as stack:
            self._threads = {host: stack.enter_context(ThreadPoolExecutor(1)) for host in self._hosts}
            try:
                self._hand_out(self._left)
                yield from self._gather()
            except BaseException:  # The threads end once the connections have.
                for host in self._threads:
                    host.hang_up()
                raise

    def _gather(self) -> Iterator[TestEnded]:
        while self._shares:
            event = self._events.get()
            if isinstance(event, TestEnded):
                self._left.remove(event.finished.id)
                yield event
            elif not isinstance(event, Future):
                self._loop.say(event)
            elif isinstance(lost := event.exception(), HostLostError):
                yield from self._go_on_without(*self._shares.pop(event), lost.running)
            else:
                del self._shares[event]
                event.result()

    def _hand_out(self, tests: Collection[str]) -> None:
        for host, share in _deal(self._by_model, tests, self._hosts, self._loop.plan.settings).items():
            future = self._threads[host].submit(self._measure, host, share, self._hosts[host])
            self._shares[future] = host, share
            future.add_done_callback(self._events.put)

    def _measure(self, host: RemoteHost, tests: list[str], most_gpus: int) -> None:
        loop = replace(host.seat(self._loop), say=partial(self._say, host))
        host.say(Notice(f"measuring {counted(len(tests), 'test')}"))
        try:
            for ended in take_turn(loop, tests, self._on_one_gpu, most_gpus, self._with_sides):
                self._events.put(replace(ended, finished=_signed(ended.finished, host.name)))
        except InputError as error:
            raise InputError(f"{host.name}: {error}") from None
        finally:
            if last := self._latest.get(host):
                self._latest[host] = replace(last, left=0)

    def _say(self, host: RemoteHost, said: Notice | Progress | Output) -> None:
        """All hosts share one bar, whose time is that of the slowest."""
        if not isinstance(said, Progress):
            host.say(said)
            return
        self._latest[host] = said
        parts = list(self._latest.values())
        done, left = sum(each.done for each in parts), sum(each.left for each in parts)
        longest_s = max(each.left * (each.each_s or 0) for each in parts)
        is_known = all(each.each_s or not each.left for each in parts)
        self._events.put(Progress(None, done, left, longest_s / left if longest_s and is_known else None))

    def _go_on_without(self, host: RemoteHost, share: list[str], running: Sequence[Started]) -> Iterator[TestEnded]:
        """A test that was running is not tried again, since it may be what brings hosts down."""
        if self._hosts.pop(host, None):
            self._loop.say(Notice(f"{host.name}: the connection was lost", even_if_quiet=True))
        places = {each.id: each.location for each in running}
        for test_id in (each for each in share if each in self._left and (each in places or not self._hosts)):
            self._left.remove(test_id)
            when = "while this test ran there" if test_id in places else "before this test ended, and no host is left"
            why = f"The connection to {host.name} was lost {when}. Check that host, and run the test again."
            finished = Finished(test_id, passed=False, location=places.get(test_id), why=why, lost=True)
            yield TestEnded(finished)
        self._hand_out(self._left.intersection(share))


def _deal(
    by_model: Groups, tests: Collection[str], hosts: Mapping[RemoteHost, int], settings: Settings
) -> dict[RemoteHost, list[str]]:
    """Shares out the tests. A check prefers hosts that a test has a baseline for, since others must run both sides."""
    store, is_check = Store(Path(settings.baselines)), not (settings.update or settings.against)
    machines = {host: host.machine(settings.machine) for host in hosts}
    prefers = is_check and len(set(machines.values())) > 1
    fitting = {
        test_id: tuple(host for host in hosts if prefers and store.of_test(test_id, machines[host])) or tuple(hosts)
        for test_id in tests
    }
    places: dict[str, RemoteHost] = {}
    for fit in set(fitting.values()):
        seats = [host for host in fit for _ in range(hosts[host])]
        parts = split_tests(([each for each in group if fitting.get(each) == fit] for group in by_model), len(seats))
        places |= {test_id: host for host, part in zip(seats, parts, strict=True) for test_id in part}
    shares = {host: [each for group in by_model for each in group if places.get(each) is host] for host in hosts}
    return {host: share for host, share in shares.items() if share}


def _signed(finished: Finished, name: str) -> Finished:
    """Adds the host's name, so that a failure says where it happened."""
    reports = tuple(each | {"sections": [*each["sections"], ["llmperf host", name]]} for each in finished.reports)
    return structs.replace(finished, reports=reports, why=f"{name}: {finished.why}" if finished.lost else finished.why)
