"""From the arguments of `measure()`, `sweep()` and `compare()` to something that can be declared and timed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from pytest_llmperf.backends import spanning
from pytest_llmperf.backends.pool import Pool, Slot
from pytest_llmperf.backends.protocol import Server
from pytest_llmperf.machine import gpu_worker
from pytest_llmperf.measure import conversations, declaration, images, prompts, texts
from pytest_llmperf.measure.callable_subject import CALLABLE_KEYWORDS, CallableSubject, name_of, takes
from pytest_llmperf.measure.chat_subjects import ChatCallable, ChatModel
from pytest_llmperf.measure.kinds.stream import StreamKind
from pytest_llmperf.measure.kinds.sweep import SweepKind, at_depth
from pytest_llmperf.measure.lengths import LengthsMet
from pytest_llmperf.measure.load.plan import LoadPlan
from pytest_llmperf.measure.model_subject import ModelSubject
from pytest_llmperf.measure.prompts import Prompt
from pytest_llmperf.measure.stages import Stages
from pytest_llmperf.measure.subject import Subject
from pytest_llmperf.measure.task_subject import TaskSubject
from pytest_llmperf.measure.trials import TrialPlan
from pytest_llmperf.plugin import keywords
from pytest_llmperf.plugin.results.model import Model, parts
from pytest_llmperf.plugin.work import Work
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import Kind, Measurement
from pytest_llmperf.records.model_spec import LOAD_KEYWORDS, ModelSpec
from pytest_llmperf.records.scrubbing import keep_private
from pytest_llmperf.records.workload import KEYWORDS_OF, WORKLOAD_KEYWORDS, Messages, Workload, require_fit
from pytest_llmperf.runner.settings import Settings

__tracebackhide__ = True


@dataclass(frozen=True)
class Target:
    kind: Kind
    declared: dict[str, Any]
    slot: Slot | None
    open: Callable[[TrialPlan], StreamKind]
    """Loads the model."""
    to_count: Callable[[Measurement, TrialPlan], tuple[Subject, TrialPlan]]
    """The subject whose work is counted, chosen by what was timed."""
    prompts: Sequence[Prompt] = ()
    """For conversations, their exchanges."""
    conversations: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True)
class Targets:
    """Makes the targets of one test."""

    marker: Mapping[str, Any]
    settings: Settings
    pool: Pool
    met: LengthsMet
    stages: Stages

    def repeated(self, target: object, given: Mapping[str, Any]) -> Target:
        work = self._work(target, given)
        parts = conversations.exchanges(work.prompts) if work.layout else work.prompts
        return Target("stream", work.declared, work.slot, work.open, work.to_count, parts, work.layout)

    def under_load(self, target: object, given: Mapping[str, Any], plans: Sequence[LoadPlan]) -> list[Target]:
        work = self._work(target, given)
        return [
            Target(
                "load",
                work.declared | each.declared,
                work.slot,
                partial(work.open_under_load, each),
                work.to_count,
                conversations=work.layout,
            )
            for each in plans
        ]

    def is_remote(self, target: Target) -> bool:
        engine = target.slot and target.slot.engine
        return bool(engine and engine.describe().server == "remote")

    def sweep(self, target: object, depths: Sequence[int], new_tokens: int) -> Target:
        if not _is_model(target):
            _as_callable(target)
            raise InputError("sweep() cannot set the depth of a callable. Give it a loaded or wrapped model.")
        workload = at_depth(depths[-1], new_tokens)
        name, slot, spec = self._model(target, workload.likely_length)
        if slot.task != "generate":
            raise InputError(f"sweep() is for a model that generates, and this one's task is to {slot.task}.")
        make_room = partial(self.pool.make_room, keep=slot)

        def deepest(timed: Measurement, plan: TrialPlan) -> tuple[Subject, TrialPlan]:
            """The deepest point, where a cost that grows with depth is largest."""
            reached = at_depth(timed.processes[-1].prompt_tokens or 0, new_tokens, warm=True)
            return ModelSubject(name, self._engine(slot), reached, self.met), plan

        return Target(
            "sweep",
            declaration.of_sweep(spec, workload, depths, Path(self.settings.root)),
            slot,
            lambda plan: SweepKind(name, self._engine(slot), depths, new_tokens, plan, self.met, make_room),
            deepest,
        )

    def sides(self, sides: object, given: Mapping[str, Any]) -> dict[str, Target]:
        """Beside a model, a callable gets only the keywords that describe its work."""
        if not (isinstance(sides, Mapping) and len(sides) > 1 and all(isinstance(key, str) and key for key in sides)):
            raise InputError(
                'compare() takes two or more targets by name, such as {"old": old_model, "new": new_model}.'
            )
        described = keywords.select(given, CALLABLE_KEYWORDS) if any(map(_is_model, sides.values())) else given
        return {label: self.repeated(each, given if _is_model(each) else described) for label, each in sides.items()}

    def _work(self, target: object, given: Mapping[str, Any]) -> Work:
        if not _is_model(target):
            return self._of_callable(_as_callable(target), keywords.select(keywords.merge(given), WORKLOAD_KEYWORDS))
        root, merged = Path(self.settings.root), keywords.merge(given, self.marker)
        listed, keyword = texts.listed(merged, root)
        guess = Workload.from_keywords(merged)
        text, listed = texts.with_images(merged, guess, listed, root)
        _keep_private(merged, text, listed)
        longest = listed[prompts.longest(listed)].text if listed else text
        replies = len(conversations.script_of(longest)) if longest and keyword == "conversation" else 0
        likely_length = (guess.with_text(longest) if longest else guess).likely_length + 2 * replies * guess.new_tokens
        name, slot, spec = self._model(target, likely_length)
        # A marker may be meant for other models of the test.
        require_fit(merged if target is None else keywords.merge(given), slot.task)
        workload = Workload.from_keywords(keywords.select(merged, KEYWORDS_OF[slot.task]), slot.task)
        if images.of(text):
            workload = replace(workload, prompt=None, prompt_tokens=None, messages=cast(Messages, text))

        def subject_for(prompt: str | Messages | None) -> Subject:
            its, engine = workload.with_text(prompt) if prompt else workload, self._engine(slot)
            if not isinstance(engine, Server):
                images.require_text(its.text, but_images=hasattr(engine, "process"))
            if slot.task != "generate":
                return TaskSubject(name, engine, its)
            if not (its.messages and (replies or images.of(its.messages))):
                return ModelSubject(name, engine, its, self.met)
            script = conversations.script_of(its.messages) if replies else [its.messages]
            return ChatModel(name, engine, its, self.met, script, self.stages)

        declared = declaration.of_model(spec, workload, root, listed, keyword)
        return Work(declared, slot, listed, subject_for, conversations.layout(listed) if replies else ())

    def _of_callable(self, function: Callable[..., Any], described: dict[str, Any]) -> Work:
        """A callable brings its own workload. It gets only the marker's prompts, and only if it needs an argument."""
        self._require_pinned()
        if takes(function, 0) is False:
            described = keywords.merge(described, keywords.select(self.marker, texts.LISTS))
        root = Path(self.settings.root)
        listed, keyword = texts.listed(described, root)
        if takes(function, bool(listed)) is False:
            argument = "one of them" if keyword == "prompts" else "the messages so far"
            raise InputError(
                f"With {keyword}=, {name_of(function)} must take {argument} as its only argument."
                if listed
                else f"Arguments are missing for {name_of(function)}. Give prompts=, or call it in a lambda."
            )
        _keep_private(described, None, listed)
        layout = conversations.layout(listed) if keyword == "conversation" else ()

        def subject_for(text: str | Messages | None) -> Subject:
            if text and layout:
                return ChatCallable(function, described, conversations.script_of(text))
            return CallableSubject(function, described, text)

        return Work(declaration.of_callable(described, root, listed), None, listed, subject_for, layout)

    def _model(self, target: object, likely_length: int) -> tuple[str, Slot, ModelSpec | None]:
        if isinstance(target, Model):
            slot, spec = parts(target)
            if spec is None:
                self._require_pinned()
            return spec.model if spec else "the wrapped model", slot, spec
        if "model" not in self.marker:
            raise InputError(
                "There is nothing to measure. Name a model in @pytest.mark.llmperf(model=...), or give measure() a "
                "loaded model or a callable."
            )
        spec = ModelSpec.from_keywords(**keywords.select(self.marker, LOAD_KEYWORDS))
        return spec.model, self.pool.load(spec, likely_length), spec

    def _engine(self, slot: Slot) -> Any:
        engine = self.pool.engine(slot)
        if self.settings.machine is None and engine.describe().server == "remote":
            raise InputError(
                "This server runs on another machine, so its baseline cannot be stored under this machine's hardware. "
                "Name that machine with --llmperf-machine=NAME."
            )
        return engine

    def _require_pinned(self) -> None:
        """Only the user knows where their code runs, so it shares a machine of several GPUs only if they say so."""
        gpu_worker.require(self.marker.get("device") in spanning.FIRST_GPU)


def _keep_private(given: Mapping[str, Any], text: str | Messages | None, listed: Sequence[Prompt]) -> None:
    keep_private(given.get("generate"), text, [each.text for each in listed])


def _is_model(target: object) -> bool:
    return target is None or isinstance(target, Model)


def _as_callable(target: object) -> Callable[..., Any]:
    if isinstance(target, str | Path):
        raise InputError("measure() takes a loaded model, not its name. Pass llmperf_models.load(name).")
    if hasattr(target, "generate") or hasattr(target, "state_dict"):
        raise InputError(
            f"To measure this {type(target).__name__}, pass llmperf_models.wrap(model, tokenizer), or a lambda."
        )
    if not callable(target):
        raise InputError(
            f"measure() cannot repeat a {type(target).__name__}. Pass a callable that starts the work anew, "
            "such as lambda: app.stream(question)."
        )
    return target
