"""Speech to text with transformers, on made-up audio. A model that decodes tokens streams them."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from transformers import AutoFeatureExtractor

from pytest_llmperf.backends.checkpoints import hub_arguments
from pytest_llmperf.backends.protocol import SEED, Inputs, Request
from pytest_llmperf.backends.pytorch import forcing
from pytest_llmperf.backends.pytorch.engine import Streamer
from pytest_llmperf.backends.pytorch.task_engine import TorchTaskEngine
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.model_spec import ModelSpec
from pytest_llmperf.records.workload import Workload

# Whisper starts with these of its own: the language, the task, and that there are no timestamps.
_OWN_TOKENS = 4


class SpeechEngine(TorchTaskEngine):
    @property
    def tokenizer(self) -> Any:
        """The processor that `wrap()` was given, or else the feature extractor that was saved with the model."""
        if isinstance(spec := self._tokenizer or ModelSpec(self.model.name_or_path), ModelSpec):
            try:
                self._tokenizer = AutoFeatureExtractor.from_pretrained(spec.model, **hub_arguments(spec))
            except (OSError, ValueError):
                raise InputError("Speech needs the model's feature extractor. Pass its processor to wrap().") from None
        return self._tokenizer

    def inputs(self, workload: Workload) -> Inputs:
        streams = bool(self.model.config.is_encoder_decoder)
        if not streams and not any(base.__name__.endswith("ForCTC") for base in type(self.model).__mro__):
            raise InputError(
                f"A {type(self.model).__name__} takes its audio within a prompt, which only its processor can write. "
                "Give measure() a function that builds the request and generates, or time text with task='generate'."
            )
        room = getattr(self.model.config, "max_target_positions", None)
        if streams and room and workload.new_tokens > room - _OWN_TOKENS:
            raise InputError(f"This model generates at most {room - _OWN_TOKENS} tokens. Lower new_tokens.")
        rows = self._audio(workload.audio_s or 0) * workload.batch_size
        seed, sampling = Request((), 0, workload.generate).sampler()

        def run(new_tokens: int, on_step: Callable[[Sequence[int]], None]) -> Any:
            features = self._features(rows)
            if not streams:
                with torch.inference_mode():
                    return self.model(**features).logits.argmax(dim=-1).cpu()
            if seed is not None:
                torch.manual_seed(seed)
            lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
            return self.model.generate(
                **features, **lengths, streamer=Streamer(on_step), **{"num_beams": 1, **sampling}
            )

        return Inputs(run, len(rows), streams=streams)

    def logits(self, steps: int) -> Sequence[Any]:
        """The logits before each of `steps` made-up tokens. For a CTC model, those of the first `steps` frames."""
        features = self._features(self._audio(1.0))
        if self.model.config.is_encoder_decoder:
            lowest = self.model.config.vocab_size // 8
            return forcing.logits_of(self.model.generate, range(lowest, lowest + steps), **features)
        with torch.inference_mode():
            return list(self.model(**features).logits[0, :steps].float().cpu().numpy())

    @cached_property
    def _extractor(self) -> Any:
        extractor = getattr(self.tokenizer, "feature_extractor", self.tokenizer)
        if not hasattr(extractor, "sampling_rate"):
            raise InputError("wrap() needs the processor of a speech model, not its tokenizer. Pass the processor.")
        return extractor

    def _audio(self, seconds: float) -> list[Any]:
        """Audio beyond a model's window is cut into windows, which form a batch."""
        samples = max(1, round(seconds * self._extractor.sampling_rate))
        audio = np.random.default_rng(SEED).normal(0, 0.05, samples).astype(np.float32)
        window = getattr(self._extractor, "n_samples", samples)
        return [audio[start : start + window] for start in range(0, samples, window)]

    def _features(self, rows: Sequence[Any]) -> Any:
        features = self._extractor(rows, sampling_rate=self._extractor.sampling_rate, return_tensors="pt")
        return features.to(self.model.device, self.model.dtype)
