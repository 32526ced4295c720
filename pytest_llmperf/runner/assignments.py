"""Seeing a job through. A worker that dies fails the test that it was in, and the rest go on in a new one."""

import queue
import signal
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from pytest_llmperf.environments.environment import Environment
from pytest_llmperf.machine import source
from pytest_llmperf.records.scrubbing import keep_private
from pytest_llmperf.runner import crashes
from pytest_llmperf.runner.hosts.host import Host, Worker
from pytest_llmperf.runner.messages import NEXT_TEST, Finished, Job, Notice, Order, Private, Question, Started, Suite
from pytest_llmperf.runner.progress import Progress, Tell
from pytest_llmperf.runner.worker_process import Exited, Output, WorkerProcess

Say = Callable[[Notice | Progress | Output], None]
_KEPT_OUTPUT = 200_000
_POLL_S = 0.5
_NOT_COLLECTED = (
    "A fresh process did not collect this test. Its id must be the same in every process: "
    "look for parameters that come from a set, a clock or a random number."
)


class Workers:
    """Any number at work together on one host. Leaving the block stops them all."""

    def __init__(self, say: Say, host: Host) -> None:
        self.say, self.host = say, host
        self._working: dict[Worker, Assignment] = {}
        self._inbox: queue.Queue[tuple[Worker, object]] = queue.Queue()

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *_: object) -> None:
        try:
            for worker, assignment in self._working.items():
                worker.ask_to_leave()
                if assignment.environment.is_prefix:
                    worker.interrupt()
            for worker in self._working:
                worker.wait()
        finally:
            for worker in self._working:
                worker.kill()

    def add(self, worker: Worker, assignment: "Assignment") -> None:
        self._working[worker] = assignment
        worker.follow(lambda said: self._inbox.put((worker, said)))

    def wait(self, assignments: Collection["Assignment"]) -> "Assignment":
        """For one of these to have a question, or to be over."""
        while not (found := next((each for each in assignments if each.question or each.is_over), None)):
            try:
                worker, said = self._inbox.get(timeout=_POLL_S)  # On Windows, Ctrl-C would not end a plain wait.
            except queue.Empty:
                continue
            if isinstance(said, Exception):
                raise said
            # What is left behind by a worker that has gone may still write to its pipes.
            if assignment := self._working.pop(worker) if isinstance(said, Exited) else self._working.get(worker):
                assignment.hear(worker, said)
        return found


class Assignment:
    """Each of its tests ends in a `Finished`."""

    def __init__(
        self,
        workers: Workers,
        environment: Environment,
        job: Job,
        *,
        prefix: str = "",
        early: WorkerProcess | None = None,
    ) -> None:
        """`prefix` is for its lines of progress. An `early` worker has started already."""
        self.environment = environment
        self.failure: str | None = None
        """Of pytest as a whole."""
        self._workers, self._prefix = workers, prefix
        self._job = replace(job, args=tuple(map(environment.argument, job.args)), sys_path=environment.sys_path)
        self._waiting = dict.fromkeys(job.tests)
        self._questions: deque[tuple[Worker | None, Question]] = deque()
        self._output = ""
        self._start(early)

    @property
    def question(self) -> Question | None:
        return self._questions[0][1] if self._questions else None

    @property
    def is_over(self) -> bool:
        return self._exited and not self._questions

    def next_question(self) -> Question | None:
        """`None` once it is over."""
        return self._workers.wait([self]).question

    def answer(self, order: Order) -> None:
        worker, _ = self._questions.popleft()
        if worker and self._listens:
            worker.send(order)

    def hear(self, worker: Worker, said: object) -> None:
        if isinstance(said, Output):
            self._output = (self._output + said.text).rpartition(NEXT_TEST)[2][-_KEPT_OUTPUT:]
            self._workers.say(Output(said.text.replace(NEXT_TEST, "")))
        elif isinstance(said, Notice):
            self._workers.say(Notice(self._prefix + said.text))
        elif isinstance(said, Private):
            keep_private(said.texts)
        elif isinstance(said, Exited):
            self._after_exit(said.code)
        elif isinstance(said, Question):
            self._questions.append((worker, said))
            self._note(said)

    def _start(self, early: WorkerProcess | None = None) -> None:
        source.keep_keys_private(Path.cwd())
        job = replace(self._job, tests=tuple(self._waiting), variables=early and early.variables())
        worker = early or self._workers.host.start(self.environment, job)
        self._workers.add(worker, self)
        worker.send(job)
        self.running: Started | None = None
        self._given, self._output, self._is_early = len(job.tests), "", bool(early)
        self._exited = self._collected = self._listens = False

    def _note(self, question: Question) -> None:
        if isinstance(question, Suite):
            self._collected, self._listens, there = True, question.listens, set(question.tests)
            why = "\n".join([_NOT_COLLECTED, *question.errors.values()])
            for test_id in [each for each in self._waiting if each not in there]:
                self._lose(Finished(test_id, passed=False, why=why, absent=True))
        elif isinstance(question, Started):
            self.running = question
        elif isinstance(question, Finished):
            self.running = None
            if not question.count_later:
                del self._waiting[question.id]

    def _after_exit(self, code: int) -> None:
        self._exited, cause = True, crashes.explain(code, self._output, collected=self._collected)
        if self.running:
            self._lose(Finished(self.running.id, passed=False, location=self.running.location, why=cause))
        # It got through no test, and neither would another. But an early worker leaves if it started too early.
        elif len(self._waiting) == self._given and not self._is_early:
            self.failure = None if self._collected else cause
            for test_id in list(self._waiting):
                self._lose(Finished(test_id, passed=False, why=cause))
        if self._waiting:
            self._start()

    def _lose(self, finished: Finished) -> None:
        del self._waiting[finished.id]
        self._questions.append((None, replace(finished, lost=True)))


def only_progress(tell: Tell) -> Say:
    return lambda said: None if isinstance(said, Output) else tell(said if isinstance(said, Progress) else said.text)


@contextmanager
def ending_as_on_ctrl_c() -> Iterator[None]:
    """A job that is cancelled, or loses its terminal, must wait for its workers and clean up."""
    endings = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")]
    is_main = threading.current_thread() is threading.main_thread()
    caught = [each for each in endings if is_main and signal.getsignal(each) == signal.SIG_DFL]
    for each in caught:
        signal.signal(each, signal.default_int_handler)
    try:
        yield
    finally:
        for each in caught:
            signal.signal(each, signal.SIG_DFL)
