"""Figures as people read them."""

from collections.abc import Iterable

from pytest_llmperf.records.metrics import METRICS

SAME = "same"


def figure(metric: str, value: float | None, unit: str = "tokens") -> str:
    """Such as "230 ms", "41.7 tokens/s" or "4.90 GiB"."""
    if value is None:
        return "unknown"
    row = METRICS[metric]
    if row.unit == "rate":
        return f"{_digits(value)} {row.counts or unit}/s"
    if row.unit == "bytes":
        return size(value)
    if row.unit == "share":
        return percent(value)
    if row.unit in ("cores", "joules"):
        return f"{value:.3g} {row.unit}"
    return f"{value:.3g}" if row.unit in ("ratio", "drift") else duration(value * 1e6)


def size(count: float) -> str:
    return f"{_digits(count / 2**30)} GiB" if count >= 2**30 else f"{_digits(count / 2**20)} MiB"


def duration(microseconds: float) -> str:
    return f"{_digits(microseconds / 1e6)} s" if microseconds >= 999_500 else f"{_digits(microseconds / 1e3)} ms"


def amount(count: float) -> str:
    """Such as "27,400" or "86.1 billion"."""
    for word, unit in (("trillion", 1e12), ("billion", 1e9), ("million", 1e6)):
        if count >= 0.9995 * unit:
            return f"{_digits(count / unit)} {word}"
    return f"{count:,.0f}"


def percent(share: float) -> str:
    return f"{share:,.{1 if abs(share) < 0.0995 else 0}%}".replace(".0%", "%")


def relative(cost_ratio: float, metric: str = "latency_s") -> str:
    """Such as "12% slower". Slower is by so much more time, and faster by so much more speed."""
    better, worse = METRICS[metric].comparatives
    times = 1 / cost_ratio if better == "faster" and 0 < cost_ratio < 1 else cost_ratio
    amount = percent(abs(times - 1))
    return SAME if amount == "0%" else f"{amount} {worse if cost_ratio > 1 else better}"


def some(words: Iterable[str], most: int = 3) -> str:
    words = list(words)
    return ", ".join(words[:most]) + (f" and {len(words) - most:,} more" if len(words) > most else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def _digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.1f}" if value >= 9.995 else f"{value:.2f}"
