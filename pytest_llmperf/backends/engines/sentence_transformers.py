"""sentence-transformers: `encode()` of an embedder, and `predict()` of a cross-encoder."""

from typing import Any

import sentence_transformers
from sentence_transformers import CrossEncoder

from pytest_llmperf.backends import checkpoints, passages, tasks
from pytest_llmperf.backends.load_warnings import logged_warnings
from pytest_llmperf.backends.protocol import Inputs, not_a_model
from pytest_llmperf.backends.pytorch import devices
from pytest_llmperf.backends.pytorch.task_engine import TorchTaskEngine
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.model_spec import ModelSpec
from pytest_llmperf.records.workload import Workload

_CLASSES = {"embed": "SentenceTransformer", "rerank": "CrossEncoder"}


def load(spec: ModelSpec) -> "SentenceEngine":
    saved_by = checkpoints.sentence_class(spec)
    task = spec.task or tasks.choose(checkpoints.read_config(spec), saved_by)
    if task not in _CLASSES:
        raise InputError(f"This model's task is to {task}, which sentence-transformers cannot do. Leave out backend=.")
    name = saved_by if task == "embed" and saved_by not in (None, "CrossEncoder") else _CLASSES[task]
    model_class: Any = getattr(sentence_transformers, str(name), None)
    if not hasattr(model_class, "encode" if task == "embed" else "predict"):
        raise InputError(
            f"This release of sentence-transformers has no {name:.40}. Upgrade it, or {tasks.USE_A_CALLABLE}."
        )
    options = {"device": devices.choose(spec.device), "revision": spec.revision, **spec.options}
    with logged_warnings(spec) as warned:
        model = model_class(spec.model, **options)
    return SentenceEngine(task, model, None, context=spec.context, warnings=warned)


def wrap(model: Any, tokenizer: Any) -> "SentenceEngine":
    if not hasattr(model, "encode") and not isinstance(model, CrossEncoder):
        raise not_a_model(model)
    return SentenceEngine("rerank" if isinstance(model, CrossEncoder) else "embed", model, None)


class SentenceEngine(TorchTaskEngine):
    backend = "sentence-transformers"

    @property
    def tokenizer(self) -> Any:
        return self.model.tokenizer

    def inputs(self, workload: Workload) -> Inputs:
        model, query = self.model, [passages.QUERY] * (self.task == "rerank")
        cut_at = getattr(model, "max_seq_length", None) or getattr(model, "max_length", None)
        context = min(filter(None, (self._context, cut_at)), default=None)
        texts, tokens = passages.of(workload, lambda text: len(self.tokenizer.encode(*query, text)), context)
        call, given = (model.predict, [(*query, text) for text in texts]) if query else (model.encode, texts)
        return Inputs(lambda *_: call(given, batch_size=len(texts), show_progress_bar=False), len(texts), tokens)

    def _modules(self) -> list[Any]:
        """Before release 4, a cross-encoder is no module itself."""
        return list((self.model if hasattr(self.model, "modules") else self.model.model).modules())
