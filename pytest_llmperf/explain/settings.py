"""Settings that changed in effect, although the user declared the same."""

from collections.abc import Iterator
from difflib import SequenceMatcher

from pytest_llmperf.records import parts
from pytest_llmperf.records.measurement import Measurement, Setup
from pytest_llmperf.records.phases import in_phase
from pytest_llmperf.records.samples import Exchange
from pytest_llmperf.records.units import counted, duration, size
from pytest_llmperf.records.work import PHASES, Work

_TITLES = {"kv_cache": "KV cache", "kernel": "quantized kernel", "attention": "attention implementation"}
_SAME_SIZE = 1.02
_SAME_REUSE = 1.1


def changes(old: Measurement, new: Measurement) -> Iterator[str]:
    if old.setup and new.setup:
        yield from _of_setup(old.setup, new.setup)
    if old.work and new.work and old.work.attention and new.work.attention not in (None, old.work.attention):
        yield f"attention: {old.work.attention} -> {new.work.attention}{_gpu_gain(new, old.work, new.work)}"
    before, after = old.processes[0].prompt_tokens, new.processes[0].prompt_tokens
    if before and after and after > _SAME_SIZE * before:
        yield f"prompt: {before:,} -> {after:,} tokens"
    before, after = old.processes[0].cached_tokens, new.processes[0].cached_tokens
    if before and after is not None and before > _SAME_REUSE * after:
        yield f"prompt cache: {before:,} -> {after:,} tokens reused"
    yield from _lost_reuse(old, new)


def _lost_reuse(old: Measurement, new: Measurement) -> Iterator[str]:
    """Names the exchange that lost most."""
    exchanges = zip(parts.numbers(new), parts.exchanges(old), parts.exchanges(new), strict=False)
    lost = [
        (was - now, number, was, now)
        for number, before, after in exchanges
        if (was := before.reused_tokens) and (now := after.reused_tokens) is not None
        # Shorter replies leave less to reuse, and as little to compute.
        if was > _SAME_REUSE * now and _computed(after) > _SAME_REUSE * _computed(before)
    ]
    if lost:
        _, number, was, now = max(lost)
        others = f", and fewer in {counted(len(lost) - 1, 'more exchange')}" if lost[1:] else ""
        yield f"prompt cache: {was:,} -> {now:,} tokens reused in exchange {number}{others}"


def _computed(exchange: Exchange) -> float:
    """The prompt's tokens that came from no cache. It is below zero where only those that did are known."""
    return (exchange.prompt_tokens or 0) - (exchange.reused_tokens or 0)


def changes_of_build(old: Measurement, new: Measurement) -> Iterator[str]:
    """These change in many harmless updates, so they come after all other evidence."""
    before, after = (each.setup.settings.get("build") if each.setup else None for each in (old, new))
    if before and after and before != after:
        yield f"build: {before} -> {after}"
    if old.driver and new.driver and old.driver != new.driver:
        yield f"GPU driver: {old.driver} -> {new.driver}"


def all_changes(old: Measurement, new: Measurement) -> list[str]:
    return [*changes(old, new), *changes_of_build(old, new)]


def _of_setup(old: Setup, new: Setup) -> Iterator[str]:
    if old.backend != new.backend:
        yield f"backend: {old.backend} -> {new.backend}"
    if old.gpu_share is not None and new.gpu_share is not None and abs(old.gpu_share - new.gpu_share) > 0.005:
        yield f"weights on the GPU: {old.gpu_share:.0%} -> {new.gpu_share:.0%}"
    for name in sorted((old.settings.keys() & new.settings.keys()) - {"build"}):
        if name == "command":
            yield from _of_command(old.settings[name].split(), new.settings[name].split())
        elif old.settings[name] != new.settings[name]:
            yield f"{_TITLES.get(name, name.replace('_', ' '))}: {old.settings[name]} -> {new.settings[name]}"
    before, after = sum(old.weight_bytes.values()), sum(new.weight_bytes.values())
    if before and after > _SAME_SIZE * before and old.settings.get("dtype") == new.settings.get("dtype"):
        yield f"weights and buffers: {size(before)} -> {size(after)}"


def _of_command(old: list[str], new: list[str]) -> Iterator[str]:
    """Only the words that differ, each after its flag."""
    parts = []
    for change, start, end, new_start, new_end in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        flag = f"{old[start - 1]} " if start and old[start - 1].startswith("-") and change == "replace" else ""
        was, now = " ".join(old[start:end]), " ".join(new[new_start:new_end])
        if change != "equal":
            parts.append(f"{flag}{was} -> {now}" if was and now else f"now with {now}" if now else f"without {was}")
    if parts:
        yield f"command: {'; '.join(parts)}"


def _gpu_gain(run: Measurement, old: Work, new: Work) -> str:
    pairs = {phase: (old.totals(phase).gpu_us, new.totals(phase).gpu_us) for phase in PHASES}
    gains = [(after / before, after - before, phase) for phase, (before, after) in pairs.items() if before and after]
    ratio, gain_us, phase = max(gains, default=(1.0, 0.0, PHASES[0]))
    return f" (+{duration(gain_us)} of GPU time {in_phase(run, phase)})" if ratio > _SAME_SIZE else ""
