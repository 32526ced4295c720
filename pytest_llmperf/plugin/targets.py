"""From the arguments of `measure()`, `sweep()` and `compare()` to something that can be declared and timed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pytest_llmperf.backends import spanning
from pytest_llmperf.backends.pool import Pool, Slot
from pytest_llmperf.machine import gpu_worker
from pytest_llmperf.measure import declaration, prompts
from pytest_llmperf.measure.callable_subject import CALLABLE_KEYWORDS, CallableSubject, name_of, takes
from pytest_llmperf.measure.kinds.load import LoadKind
from pytest_llmperf.measure.kinds.prompt_set import PromptSetKind
from pytest_llmperf.measure.kinds.stream import StreamKind
from pytest_llmperf.measure.kinds.sweep import SweepKind, at_depth
from pytest_llmperf.measure.lengths import LengthsMet
from pytest_llmperf.measure.load.plan import LoadPlan
from pytest_llmperf.measure.model_subject import ModelSubject
from pytest_llmperf.measure.prompts import Prompt
from pytest_llmperf.measure.subject import Subject
from pytest_llmperf.measure.task_subject import TaskSubject
from pytest_llmperf.measure.trials import TrialPlan
from pytest_llmperf.plugin import keywords
from pytest_llmperf.plugin.results.model import Model, parts
from pytest_llmperf.records.errors import InputError, PromptError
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
    """It loads the model."""
    to_count: Callable[[Measurement], Subject]
    """From what was timed."""
    prompts: Sequence[Prompt] = ()


@dataclass(frozen=True)
class _Subjects:
    """A model with its workload, or a callable."""

    declared: dict[str, Any]
    slot: Slot | None
    prompts: Sequence[Prompt]
    subject_for: Callable[[str | Messages | None], Subject]

    def subjects(self) -> list[Subject]:
        """One for each prompt. It loads the model."""
        return list(map(self._subject, self.prompts)) or [self.subject_for(None)]

    def _subject(self, prompt: Prompt) -> Subject:
        try:
            return self.subject_for(prompt.text)
        except PromptError as error:
            raise prompt.error(str(error)) from None


@dataclass(frozen=True)
class Targets:
    """Those of one test."""

    marker: Mapping[str, Any]
    settings: Settings
    pool: Pool
    met: LengthsMet

    def repeated(self, target: object, given: Mapping[str, Any]) -> Target:
        work = self._work(target, given)
        longest = prompts.longest(work.prompts) if work.prompts else 0

        def open_(plan: TrialPlan) -> StreamKind:
            subjects = work.subjects()
            return PromptSetKind(subjects, longest, plan) if work.prompts else StreamKind(subjects[0], plan)

        return Target("stream", work.declared, work.slot, open_, lambda _: work.subjects()[longest], work.prompts)

    def under_load(self, target: object, given: Mapping[str, Any], plans: Sequence[LoadPlan]) -> list[Target]:
        work = self._work(target, given)
        longest = prompts.longest(work.prompts) if work.prompts else 0

        def open_(load_plan: LoadPlan, plan: TrialPlan) -> StreamKind:
            return LoadKind(work.subjects(), longest, plan, load_plan)

        return [
            Target(
                "load",
                work.declared | each.declared,
                work.slot,
                partial(open_, each),
                lambda _: work.subjects()[longest],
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

        def deepest(timed: Measurement) -> Subject:
            """Where a cost of depth is largest."""
            reached = at_depth(timed.processes[-1].prompt_tokens or 0, new_tokens, warm=True)
            return ModelSubject(name, self._engine(slot), reached, self.met)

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

    def _work(self, target: object, given: Mapping[str, Any]) -> _Subjects:
        if not _is_model(target):
            return self._of_callable(_as_callable(target), keywords.select(keywords.merge(given), WORKLOAD_KEYWORDS))
        root, merged = Path(self.settings.root), keywords.merge(given, self.marker)
        listed = prompts.read(merged["prompts"], root) if "prompts" in merged else []
        _keep_private(merged, listed)
        guess = Workload.from_keywords(merged)
        guess = guess.with_text(listed[prompts.longest(listed)].text) if listed else guess
        name, slot, spec = self._model(target, guess.likely_length)
        # A marker may be meant for other models of the test.
        require_fit(merged if target is None else keywords.merge(given), slot.task)
        workload = Workload.from_keywords(keywords.select(merged, KEYWORDS_OF[slot.task]), slot.task)

        def subject_for(text: str | Messages | None) -> Subject:
            its = workload.with_text(text) if text else workload
            if slot.task == "generate":
                return ModelSubject(name, self._engine(slot), its, self.met)
            return TaskSubject(name, self._engine(slot), its)

        return _Subjects(declaration.of_model(spec, workload, root, listed), slot, listed, subject_for)

    def _of_callable(self, function: Callable[..., Any], described: dict[str, Any]) -> _Subjects:
        """It brings its own work. Of the marker's, it gets only the prompts, and those only if it needs one."""
        self._require_pinned()
        if takes(function, 0) is False:
            described = keywords.merge(described, keywords.select(self.marker, ["prompts"]))
        has_prompts, root = "prompts" in described, Path(self.settings.root)
        if takes(function, has_prompts) is False:
            raise InputError(
                f"With prompts=, {name_of(function)} must take one of them as its only argument."
                if has_prompts
                else f"Arguments are missing for {name_of(function)}. Give prompts=, or call it in a lambda."
            )
        listed = prompts.read(described["prompts"], root) if has_prompts else []
        _keep_private(described, listed)

        def subject_for(text: str | Messages | None) -> Subject:
            return CallableSubject(function, described, text)

        return _Subjects(declaration.of_callable(described, root, listed), None, listed, subject_for)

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
                "This server runs on another machine, so our own hardware cannot key its baseline. "
                "Name that machine with --llmperf-machine=NAME."
            )
        return engine

    def _require_pinned(self) -> None:
        """Only the user knows where their code runs, so it shares a machine of several GPUs only if they say so."""
        gpu_worker.require(self.marker.get("device") in spanning.FIRST_GPU)


def _keep_private(given: Mapping[str, Any], listed: Sequence[Prompt]) -> None:
    keep_private(*map(given.get, ("prompt", "messages", "generate")), [each.text for each in listed])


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
