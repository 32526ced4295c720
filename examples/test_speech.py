"""Speech to text, and an encoder-decoder for text. Both run on a CPU too."""

import pytest


@pytest.mark.llmperf(model="openai/whisper-tiny", audio_s=10, new_tokens=16)
def test_transcribe(llmperf):
    assert llmperf.measure().real_time_factor < 5


@pytest.mark.llmperf(model="google/flan-t5-small", prompt="Translate to German: How old are you?", new_tokens="natural")
def test_translate(llmperf):
    llmperf.assert_latency(max_s=10)
