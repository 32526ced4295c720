"""A sweep as CSV: what `to_csv()` writes, and what a spreadsheet makes of that. Also exllamav2's log of one."""

import csv
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from pytest_llmperf.machine.text_files import BadFileError, write_atomically
from pytest_llmperf.records.formulas import speeds_by_depth
from pytest_llmperf.records.limits import MAX_DEPTHS, MAX_NEW_TOKENS, MAX_PROMPT_TOKENS
from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.samples import Process, Trial, to_waits_us

_COLUMNS = ("depth", "new_tokens", "tokens_per_second")
_ID = "curve"
_USUAL_WINDOW = 128
_BOUNDS = {
    "depth": (0, MAX_PROMPT_TOKENS),
    "new_tokens": (2, MAX_NEW_TOKENS),
    "tokens_per_second": (1e-3, 1e5),
}
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.\s']\d{3})+")
_GROUPED_WITH_DECIMALS = re.compile(r"(?P<thousands>[1-9]\d{0,2})([,.\s'])(?P<rest>\d{3}(?!\2)[,.]\d+)")
_LOGGED = re.compile(
    r"Position\s+(?P<depth>\d+)\s*\+\s*(?P<new_tokens>\d+)\s+tokens:\s*(?P<tokens_per_second>[\d.,]+)\s*t/s"
)
_STARTS_AS_LOGGED = re.compile(r"\W*Position\s+\d")
ROW_ADVICE = "Correct or remove the row."


def write(path: Path, measurement: Measurement) -> None:
    tokens = {trial.depth: len(trial.waits_us) for trial in measurement.trials}
    rows = (f"{depth},{tokens[depth]},{speed:.4f}" for depth, speed in speeds_by_depth(measurement.processes).items())
    write_atomically(path, "\n".join([",".join(_COLUMNS), *rows]) + "\n")


def is_heading(line: str) -> bool:
    return {"depth", "tokens_per_second"} <= set(heading_of(line)[1])


def parse(path: Path, lines: Iterable[str]) -> Measurement:
    """One process, whose every window ran at an even pace. Whatever stands above the heading is skipped."""
    return _curve(path, _rows(path, lines))


def is_log(text: str) -> bool:
    return bool(_LOGGED.search(text))


def parse_log(path: Path, lines: Iterable[str]) -> Measurement:
    """What exllamav2's `test_inference.py --speed` prints, among any other lines."""
    return _curve(path, _logged_rows(path, lines))


def even_window(depth: int, tokens: int, speed: float) -> Trial:
    return Trial(depth=depth, waits_us=to_waits_us(step / speed for step in range(tokens)))


def _rows(path: Path, lines: Iterable[str]) -> Iterator[tuple[int, dict[str, str]]]:
    numbered = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    delimiter, names = next(heading_of(line) for _, line in numbered if is_heading(line))
    for number, line in numbered:
        cells = cells_of(line, delimiter)
        if not any(cells) or cells[0].startswith(("#", "```")) or is_heading(line):
            continue
        if any(cells[len(names) :]):
            raise BadFileError(
                path, number, f"the row has {len(cells)} cells, and the heading {len(names)}. {ROW_ADVICE}"
            )
        yield number, {"new_tokens": str(_USUAL_WINDOW), **dict(zip(names, cells, strict=False))}


def _logged_rows(path: Path, lines: Iterable[str]) -> Iterator[tuple[int, dict[str, str]]]:
    for number, line in enumerate(lines, 1):
        if row := _LOGGED.search(line):
            # The last window is what was left of the context, and one token has no pace.
            yield from [(number, row.groupdict())] if row["new_tokens"] != "1" else []
        elif _STARTS_AS_LOGGED.match(line):
            raise BadFileError(path, number, f"not like `Position 128 + 128 tokens: 31.6 t/s`. {ROW_ADVICE}")


def _curve(path: Path, rows: Iterable[tuple[int, dict[str, str]]]) -> Measurement:
    trials: dict[int, Trial] = {}
    tokens = 0
    for number, row in rows:
        try:
            depth, count, speed = (_number(name, row.get(name, "")) for name in _COLUMNS)
            if depth in trials:
                raise ValueError(f"depth {depth:.0f} comes twice, and a file holds one run")
            if (tokens := tokens + int(count)) > MAX_NEW_TOKENS or len(trials) == MAX_DEPTHS:
                raise ValueError(f"a curve holds at most {MAX_DEPTHS:,} depths and {MAX_NEW_TOKENS:,} new tokens")
        except ValueError as error:
            raise BadFileError(path, number, f"{error}. {ROW_ADVICE}") from None
        trials[int(depth)] = even_window(int(depth), int(count), speed)
    if not trials:
        raise BadFileError(path, None, "has no row under its heading. Write it again with to_csv().")
    return Measurement(
        id=_ID, kind="sweep", processes=(Process(trials=tuple(map(trials.__getitem__, sorted(trials)))),)
    )


def heading_of(line: str) -> tuple[str, list[str]]:
    delimiter = max(",;\t|", key=line.count)
    return delimiter, [re.sub(r"\W+", "_", cell.lower()).strip("_") for cell in cells_of(line[:10_000], delimiter)]


def cells_of(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    except csv.Error:
        return [line]


def _number(name: str, text: str) -> float:
    """Counts are whole, so a separator in one groups thousands. In a speed, a lone comma is the decimal mark."""
    whole = name != "tokens_per_second"
    if whole and _GROUPED.fullmatch(text):
        text = re.sub(r"\D", "", text)
    elif both := _GROUPED_WITH_DECIMALS.fullmatch(text):
        text = f"{both['thousands']}{both['rest']}"
    least, most = _BOUNDS[name]
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        number = -1
    if not least <= number <= most or (whole and not number.is_integer()):
        raise ValueError(f"{name} is {text!r:.40}, not a {'whole ' * whole}number from {least:,g} to {most:,.0f}")
    return number
