"""Workers as the loop sees them: each with its next question. One that dies fails the test that it was in."""

import queue
import signal
import threading
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from pytest_llmperf.machine import source
from pytest_llmperf.machine.memory import HOST
from pytest_llmperf.records.scrubbing import keep_private
from pytest_llmperf.runner import crashes
from pytest_llmperf.runner.hosts.host import Host, HostLostError, Worker
from pytest_llmperf.runner.messages import (
    NEXT_TEST,
    Finished,
    Idle,
    Import,
    Job,
    Notice,
    Order,
    Private,
    Proceed,
    Question,
    Started,
    Suite,
)
from pytest_llmperf.runner.progress import Progress, Tell
from pytest_llmperf.runner.sides import Side
from pytest_llmperf.runner.worker_process import Exited, Output, WorkerProcess

_T = TypeVar("_T")
Say = Callable[[Notice | Progress | Output], None]
Steps = Generator[None, None, _T]
"""Work that yields whenever it must wait for a worker to say something. So one thread can drive several crews."""

_KEPT_OUTPUT = 200_000
_POLL_S = 0.5
_NOT_COLLECTED = (
    "A fresh process did not collect this test. Its id must be the same in every process: "
    "look for parameters that come from a set, a clock or a random number."
)


@dataclass(eq=False)
class Member:
    """A worker, as the questions that it has asked. This base class has no process, for `--llmperf-in-process`."""

    side: Side
    send: Callable[[Order], None]
    questions: deque[Question] = field(default_factory=deque)
    reply: Order | None = None
    """The answer to its question, held back until the crew lets this worker go on."""
    held: dict[str, int] = field(default_factory=dict)
    """The bytes that it takes, on the host and on each GPU."""
    holds: tuple[str, ...] = ()
    """The ports and files that it has in use."""
    threads: int | None = None
    took_turns: bool = False
    """With the other side, in its latest measurement."""
    loaded_alone: bool = True
    called_alone: bool = True
    is_over: bool = False

    @property
    def question(self) -> Question | None:
        return self.questions[0] if self.questions else None

    @property
    def can_begin(self) -> bool:
        return not self.is_over

    def is_at(self, *kinds: type) -> bool:
        return self.reply is None and isinstance(self.question, kinds)

    def answer(self, order: Order) -> None:
        self.questions.popleft()
        self.reply = None
        self.send(order)

    def ask(self, order: Order) -> Steps[Question]:
        """Answers its question, and returns its next one."""
        self.answer(order)
        while self.question is None:
            yield
        return self.question

    def begin(self, test_id: str) -> None:
        """The test that its questions are about from now on."""


def answer_all(members: Sequence[Member], order_for: Callable[[Member], Order]) -> Steps[None]:
    """Answers each member, and waits until all have their next question. They work side by side meanwhile."""
    for member in members:
        member.answer(order_for(member))
    while not all(each.question for each in members):
        yield


def together(all_steps: Sequence[Generator[_T | None]]) -> Generator[_T | None]:
    """Interleaves the generators. It yields `None` only when all of them must wait."""
    with ExitStack() as stack:
        going = [stack.enter_context(closing(each)) for each in all_steps]
        while going:
            for steps in list(going):
                for step in steps:
                    if step is None:
                        break
                    yield step
                else:
                    going.remove(steps)
            yield from [None] * bool(going)


class Workers:
    """All workers that are alive. Leaving the block stops them."""

    def __init__(self) -> None:
        self.alive: dict[Worker, Assignment] = {}
        self.inbox: queue.Queue[tuple[Worker, object]] = queue.Queue()

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, HostLostError):
            error.running = [each.running for each in self.alive.values() if each.running]
        self.dismiss(list(self.alive.values()))

    def drive(self, steps: Generator[_T | None]) -> Generator[_T]:
        """Yields all that `steps` yields but `None`, for which it waits for a worker."""
        with closing(steps):
            for step in steps:
                if step is None:
                    self.listen()
                else:
                    yield step

    def dismiss(self, members: Collection[Member]) -> None:
        leaving = [worker for worker, member in self.alive.items() if member in members]
        try:
            for worker in leaving:
                self.alive.pop(worker).is_over = True
                worker.ask_to_leave()
            for worker in leaving:
                worker.wait()
        finally:
            for worker in leaving:
                worker.kill()

    def listen(self) -> None:
        """Waits a moment for any worker to say something."""
        try:
            worker, said = self.inbox.get(timeout=_POLL_S)  # On Windows, Ctrl-C would not end a plain wait.
        except queue.Empty:
            return
        if isinstance(said, Exception):
            raise said
        # A child of a worker that has exited may still write to its pipes.
        if assignment := self.alive.pop(worker, None) if isinstance(said, Exited) else self.alive.get(worker):
            assignment.hear(said)


class Assignment(Member):
    """A worker in a process of its own. Each test that it begins ends in a `Finished`."""

    def __init__(
        self, workers: Workers, host: Host, side: Side, job: Job, say: Say, early: WorkerProcess | None = None
    ) -> None:
        """An `early` worker has started already."""
        super().__init__(side, lambda order: None if self.is_over else self._worker.send(order))
        self.on_import: Callable[[Import], None] = lambda _: None
        self.running: Started | None = None
        self.suite: Suite | None = None
        self.is_idle = False
        self.cause: str | None = None
        """Why it ended before its first test. Another would end there too."""
        self._workers, self._host, self._say, self._job = workers, host, say, job
        self._test, self._output, self._has_run = "", "", False
        self._start(early)

    @property
    def can_begin(self) -> bool:
        """A worker that died before its first test stays in the crew, and fails each test with that cause."""
        return not self.is_over or self.cause is not None

    def assign(self, job: Job) -> None:
        """Gives a spare its job."""
        self._job = job
        self.send(self._for_its_side(job))

    def begin(self, test_id: str) -> None:
        self._test = test_id
        self._lose_if_it_cannot_run()

    def answer(self, order: Order) -> None:
        """A lost test's `Finished` did not come from the worker, so nothing is sent. Only `Proceed` clears it."""
        if not (isinstance(self.question, Finished) and self.question.lost):
            super().answer(order)
        elif isinstance(order, Proceed):
            self.questions.popleft()

    def hear(self, said: object) -> None:
        match said:
            case Output():
                self._output = (self._output + said.text).rpartition(NEXT_TEST)[2][-_KEPT_OUTPUT:]
                self._say(Output(said.text.replace(NEXT_TEST, "")))
            case Notice() if self._job.leads:
                self._say(said)
            case Private():
                keep_private(said.texts)
            case Import():
                self.on_import(said)
            case Idle():
                self.is_idle, self.held = True, {HOST: said.host_bytes}
            case Suite():
                self.suite, self.side.suite = said, self.side.suite or said
                self.side.log.note(said)
                self.send(Proceed())
                self._lose_if_it_cannot_run()
            case Exited():
                self._after_exit(said.code)
            case _ if isinstance(said, Question):
                self.questions.append(said)
                self._has_run = True
                self.running = said if isinstance(said, Started) else self.running
                if isinstance(said, Finished):
                    self.running, self._test = None, ""

    def _start(self, early: WorkerProcess | None = None) -> None:
        source.keep_keys_private(Path.cwd())
        job = replace(self._for_its_side(self._job), variables=early and early.variables())
        self._worker, self._is_early = early or self._host.start(self.side.environment, job), bool(early)
        worker, inbox = self._worker, self._workers.inbox
        self._workers.alive[worker] = self
        worker.follow(lambda said: inbox.put((worker, said)))
        worker.send(job)

    def _for_its_side(self, job: Job) -> Job:
        environment = self.side.environment
        return replace(job, args=tuple(map(environment.argument, job.args)), sys_path=environment.sys_path)

    def _after_exit(self, code: int) -> None:
        if self._is_early and not self.suite:  # It leaves if it started before the user's variables were set.
            self._start()
            return
        self.is_over, cause = True, crashes.explain(code, self._output, collected=bool(self.suite))
        self.cause = None if self._has_run else cause
        if self._test:
            self.questions.clear()
            self._lose(
                Finished(self._test, passed=False, location=self.running.location if self.running else None, why=cause)
            )

    def _lose_if_it_cannot_run(self) -> None:
        if self._test and self.suite and self._test not in self.suite.tests:
            why = "\n".join([_NOT_COLLECTED, *self.suite.errors.values()])
            self._lose(Finished(self._test, passed=False, why=why, absent=True))
        elif self._test and self.cause:
            self._lose(Finished(self._test, passed=False, why=self.cause))

    def _lose(self, finished: Finished) -> None:
        self._test, self.reply = "", None
        self.questions.appendleft(replace(finished, lost=True))


def prefixed(say: Say, prefix: str) -> Say:
    return lambda said: say(replace(said, text=prefix + said.text) if isinstance(said, Notice) else said)


def only_progress(tell: Tell) -> Say:
    return lambda said: None if isinstance(said, Output) else tell(said if isinstance(said, Progress) else said.text)


@contextmanager
def ending_as_on_ctrl_c() -> Iterator[None]:
    """Treats SIGTERM and SIGHUP as Ctrl-C, so that a cancelled job waits for its workers and cleans up."""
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
