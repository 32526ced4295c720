"""Embedders and rerankers of transformers: one forward pass, from text to figures on the host."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from pytest_llmperf.backends import hf_tokenizer, passages
from pytest_llmperf.backends.protocol import Inputs
from pytest_llmperf.backends.pytorch.task_engine import TorchTaskEngine
from pytest_llmperf.records.workload import Workload


class EncoderEngine(TorchTaskEngine):
    @property
    def tokenizer(self) -> Any:
        self._tokenizer = hf_tokenizer.loaded(self._tokenizer)
        return self._tokenizer

    def inputs(self, workload: Workload) -> Inputs:
        if self._tokenizer is None and workload.prompt_tokens:
            return self._of_ids(workload.prompt_tokens)
        tokenizer, query = self.tokenizer, [passages.QUERY] * (self.task == "rerank")
        context = min(self._positions() or tokenizer.model_max_length, tokenizer.model_max_length)
        texts, tokens = passages.of(workload, lambda text: len(tokenizer(*query, text)["input_ids"]), context)
        columns = [*([each] * len(texts) for each in query), texts]
        return Inputs(
            lambda *_: self._forward(tokenizer(*columns, padding=len({*texts}) > 1, return_tensors="pt")),
            len(texts),
            tokens,
        )

    def _of_ids(self, lengths: Sequence[int]) -> Inputs:
        passages.require_room(lengths, self._positions())
        places, size = torch.arange(max(lengths)), self.model.config.vocab_size
        batch = {
            "input_ids": (size // 4 + places % (size // 2)).repeat(len(lengths), 1),
            "attention_mask": (places < torch.tensor(lengths)[:, None]).long(),
        }
        return Inputs(lambda *_: self._forward(batch), len(lengths), sum(lengths))

    def _positions(self) -> int | None:
        return self._context or getattr(self.model.config, "max_position_embeddings", None)

    def _forward(self, batch: Mapping[str, Any]) -> Any:
        """An embedding is the mean over the tokens. Other kinds of pooling cost as little."""
        tensors = {name: tensor.to(self.model.device) for name, tensor in batch.items()}
        with torch.inference_mode():
            output = self.model(**tensors)[0]
            if self.task == "embed":
                mask = tensors["attention_mask"][..., None]
                output = (output * mask).sum(dim=1) / mask.sum(dim=1)
            return output.cpu()
