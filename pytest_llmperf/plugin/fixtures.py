"""The objects behind the two fixtures."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar, overload

import pytest

from pytest_llmperf.backends.pool import Pool
from pytest_llmperf.plugin.recorder import TestRecorder
from pytest_llmperf.plugin.results.curve import Curve
from pytest_llmperf.plugin.results.load import LoadCurve, LoadResult
from pytest_llmperf.plugin.results.model import Model, parts
from pytest_llmperf.plugin.results.race import Race
from pytest_llmperf.plugin.results.result import Result
from pytest_llmperf.records.errors import InputError, LlmperfError, TrialTimeoutError, UnavailableError
from pytest_llmperf.records.limits import MAX_WAIT_US, positive_number
from pytest_llmperf.records.model_spec import ModelSpec, Task

__tracebackhide__ = True

_T = TypeVar("_T")
Target = Model | Callable[..., Any] | None


class LLMPerf:
    """The `llmperf` fixture. Its assertions use the test's only measurement, by default of the marker's model.

    @pytest.mark.llmperf(model="HuggingFaceTB/SmolLM2-135M-Instruct")
    def test_chat(llmperf):
        llmperf.assert_tokens_per_second(min=20)
    """

    def __init__(self, recorder: TestRecorder, *, strict: bool) -> None:
        self._recorder = recorder
        self._strict = strict

    def __repr__(self) -> str:
        return "<llmperf>"

    def measure(
        self,
        target: Target = None,
        *,
        name: str | None = None,
        tolerance: str | Mapping[str, str] | None = None,
        trials: int | None = None,
        warmup: int | None = None,
        setup: Callable[[], object] | None = None,
        same_answers: bool | float | None = None,
        **workload: Any,
    ) -> Result:
        """Time a loaded model, the marker's model, or a callable that returns tokens or a finished value.

        The workload is one of `prompt`, `prompts`, `messages`, `conversation` and `prompt_tokens`, with `images`,
        `new_tokens`, `batch_size`, `cached_tokens` and `generate`; or `audio_s` for speech, and `items` for a call.
        `setup` runs before each trial, off the clock. `same_answers` says whether changed answers fail the test, or
        gives the largest drift that passes.
        The comparison with the baseline fails the test after its body has run.
        """
        given = {"name": name, "tolerance": tolerance, "trials": trials, "warmup": warmup, "setup": setup, **workload}
        given["same_answers"] = same_answers
        return _for_pytest(lambda: self._recorder.measure(target, given), strict=self._strict)

    def sweep(
        self,
        target: Model | None = None,
        *,
        depths: Iterable[int],
        new_tokens: int = 128,
        name: str | None = None,
        tolerance: str | Mapping[str, str] | None = None,
    ) -> Curve:
        """Time `new_tokens` at each depth of context, on a loaded model or the marker's.

        curve = llmperf.sweep(depths=range(0, 32768, 4096))
        curve.assert_slowdown(max=2)
        """
        given = {"name": name, "tolerance": tolerance}
        return _for_pytest(lambda: self._recorder.sweep(target, depths, new_tokens, given), strict=self._strict)

    def compare(self, targets: Mapping[str, Target], **keywords: Any) -> Race:
        """Time the same work on several targets, in turns. The keywords are those of `measure()`.

        race = llmperf.compare({"q8": q8, "f16": f16}, messages=chat, new_tokens=64)
        race.assert_faster("q8", than="f16", by="10%")
        """
        return _for_pytest(lambda: self._recorder.compare(targets, keywords), strict=self._strict)

    @overload
    def under_load(self, target: Target = None, *, users: int, **keywords: Any) -> LoadResult: ...
    @overload
    def under_load(self, target: Target = None, *, rate: float, **keywords: Any) -> LoadResult: ...
    @overload
    def under_load(self, target: Target = None, *, users: Iterable[int], **keywords: Any) -> LoadCurve: ...
    @overload
    def under_load(self, target: Target = None, *, rate: Iterable[float], **keywords: Any) -> LoadCurve: ...
    def under_load(
        self,
        target: Target = None,
        *,
        users: int | Iterable[int] | None = None,
        rate: float | Iterable[float] | None = None,
        requests: int | None = None,
        slo: Mapping[str, float] | None = None,
        **keywords: Any,
    ) -> LoadResult | LoadCurve:
        """Time a server or a callable while requests overlap. The other keywords are those of `measure()`.

        `users` each send their next request when the last has ended. `rate` sends so many a second, answered or not.
        A list of either gives a curve. `slo={"ttft_s": 0.5}` says which requests count as goodput.
        """
        load = {"users": users, "rate": rate, "requests": requests, "slo": slo}
        return _for_pytest(lambda: self._recorder.under_load(target, load, keywords), strict=self._strict)

    def stage(self, name: str) -> AbstractContextManager[None]:
        """Time a part of a callable, so that a report can say which part grew.

        with llmperf.stage("retrieve"):
            passages = index.search(question)
        """
        return self._recorder.stages.mark(name)

    def assert_tokens_per_second(self, min: float, *, percentile: float | None = None) -> None:
        self._result().assert_tokens_per_second(min, percentile=percentile)

    def assert_ttft(self, max_s: float, *, percentile: float | None = None) -> None:
        self._result().assert_ttft(max_s, percentile=percentile)

    def assert_token_gap(self, max_s: float, *, percentile: float | None = None) -> None:
        self._result().assert_token_gap(max_s, percentile=percentile)

    def assert_latency(self, max_s: float, *, percentile: float | None = None) -> None:
        self._result().assert_latency(max_s, percentile=percentile)

    def assert_peak_memory(self, max_gib: float) -> None:
        self._result().assert_peak_memory(max_gib)

    def assert_energy(self, max_joules_per_token: float) -> None:
        self._result().assert_energy(max_joules_per_token)

    def assert_requests_per_second(self, min: float) -> None:
        self._load_result().assert_requests_per_second(min)

    def assert_error_rate(self, max: float | str) -> None:
        self._load_result().assert_error_rate(max)

    def assert_on_gpu(self) -> None:
        self._result().assert_on_gpu()

    def _load_result(self) -> LoadResult:
        if not isinstance(result := self._recorder.names and self._result(), LoadResult):
            raise InputError("This assertion is for a run under load. Call llmperf.under_load() first.")
        return result

    def _result(self) -> Result:
        return _for_pytest(self._recorder.only_result, strict=self._strict)


class Models:
    """The `llmperf_models` fixture.

    @pytest.fixture(scope="session")
    def chat(llmperf_models):
        return llmperf_models.load("TheBloke/openchat_3.5-16k-AWQ", options={"fuse_layers": True})
    """

    def __init__(self, pool: Pool, *, strict: bool) -> None:
        self._pool = pool
        self._strict = strict

    def __repr__(self) -> str:
        return "<llmperf_models>"

    def load(
        self,
        model: str | os.PathLike[str],
        *,
        task: Task | None = None,
        backend: str | None = None,
        device: str | None = None,
        revision: str | None = None,
        file: str | None = None,
        tokenizer: Any = None,
        context: int | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Model:
        """Load a hub id, a path or a `random:` model, on the GPU if there is one. `options` go to the engine."""

        def load() -> Model:
            spec = ModelSpec.from_keywords(
                model=model,
                task=task,
                backend=backend,
                device=device,
                revision=revision,
                file=file,
                tokenizer=tokenizer,
                context=context,
                options=options,
            )
            return Model(self._pool, self._pool.load(spec), spec)

        return _for_pytest(load, strict=self._strict)

    def serve(
        self,
        command: Sequence[str | int | os.PathLike[str]],
        *,
        model: str,
        ready_s: float = 120,
        options: Mapping[str, Any] | None = None,
    ) -> Model:
        """Start a server with OpenAI's API, which knows the model by that name. `{port}` becomes a free port.

        llmperf_models.serve(["llama-server", "-m", "model.gguf", "--port", "{port}"], model="chat")
        """

        def serve() -> Model:
            is_list = isinstance(command, list | tuple) and command
            if not (is_list and all(isinstance(word, str | int | float | os.PathLike) for word in command)):
                raise InputError('command must be a list of words, such as ["llama-server", "--port", "{port}"].')
            spec = ModelSpec.from_keywords(model=model, backend="openai", options=options)
            seconds = positive_number("ready_s", ready_s, most=MAX_WAIT_US // 10**6)
            return Model(self._pool, self._pool.serve(spec, tuple(map(str, command)), seconds), spec)

        return _for_pytest(serve, strict=self._strict)

    def wrap(self, model_object: Any, tokenizer: Any = None) -> Model:
        """Make a model that you loaded yourself measurable. It is never moved or evicted."""
        slot = _for_pytest(lambda: self._pool.wrap(model_object, tokenizer), strict=self._strict)
        return Model(self._pool, slot, None)

    def unload(self, handle: Model) -> None:
        """Release a model's memory now, or stop a server."""
        if not isinstance(handle, Model):
            raise InputError(f"unload() takes what load(), serve() or wrap() returned, not a {type(handle).__name__}.")
        self._pool.unload(parts(handle)[0])


def _for_pytest(call: Callable[[], _T], *, strict: bool) -> _T:
    """Our own errors say all there is to say, so they start at the user's line."""
    try:
        return call()
    except UnavailableError as error:
        missing = str(error)
    except TrialTimeoutError:  # Its traceback shows where the trial hung.
        raise
    except LlmperfError as error:
        raise error.with_traceback(None) from None
    if strict:
        raise UnavailableError(f"{missing} (--llmperf-strict makes this a failure)")
    pytest.skip(missing)
