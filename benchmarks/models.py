"""A model in this process, timed by the plugin's own trial loop."""

from functools import cached_property

from pytest_llmperf.backends import ModelSpec
from pytest_llmperf.backends.pool import Pool
from pytest_llmperf.measure.deadline import Deadline
from pytest_llmperf.measure.kinds.stream import StreamKind
from pytest_llmperf.measure.model_subject import ModelSubject, varied_prompts
from pytest_llmperf.measure.trials import TrialPlan
from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.workload import Workload


class Model:
    def __init__(self, name, prompt_tokens, new_tokens, backend=None, device=None, options=None):
        self._name, self._pool = name, Pool(print)
        spec = ModelSpec(name, backend, device, options=options or {})
        self.engine = self._pool.engine(self._pool.load(spec, prompt_tokens + new_tokens))
        self.prompt, self.new_tokens = varied_prompts([prompt_tokens], self.engine.vocabulary_size)[0], new_tokens

    def subject(self):
        workload = Workload.from_keywords({"prompt_tokens": len(self.prompt), "new_tokens": self.new_tokens})
        return ModelSubject(self._name, self.engine, workload)

    def prompt_tensor(self):
        import torch

        return torch.tensor([self.prompt], device=next(self.engine.model.parameters()).device)

    def measure(self, trials):
        """The time to the first token, and the tokens a second."""
        processes = [self._warm.process([self._warm.turn(None) for _ in range(trials)])]
        return METRICS["ttft_s"].value(processes), METRICS["tokens_per_second"].value(processes)

    @cached_property
    def _warm(self):
        kind = StreamKind(self.subject(), TrialPlan(Deadline(None)))
        kind.begin()
        kind.warm_up()
        return kind
