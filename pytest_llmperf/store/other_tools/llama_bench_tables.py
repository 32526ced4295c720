"""The rows of llama-bench's CSV and Markdown, under the keys of its JSON."""

import re
from collections.abc import Iterator
from pathlib import Path

from pytest_llmperf.machine.text_files import BadFileError
from pytest_llmperf.store.curve_file import ROW_ADVICE, cells_of, heading_of

_HEADING = re.compile(r"avg.ts|\|\s*test\s*\|\s*t/s", re.IGNORECASE)
_KEYS = {
    "model": "model_type",
    "size": "model_size",
    "params": "model_n_params",
    "threads": "n_threads",
    "ngl": "n_gpu_layers",
    "fa": "flash_attn",
    "sm": "split_mode",
    "mmap": "use_mmap",
}
_TEST = re.compile(r"(?:pp ?(?P<n_prompt>\d+))?\+?(?:tg ?(?P<n_gen>\d+))?(?: @ d(?P<n_depth>\d+))?")
# Whatever a console's encoding has made of the sign between the two.
_SPEED = re.compile(r"(?P<avg_ts>[\d.,]+)[^\d.,]+(?P<stddev_ts>[\d.,]+)")


def rows(path: Path, text: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Each with its line. What stands around a table is skipped, such as a log, or the rest of an issue."""
    delimiter, names = "", list[str]()
    for number, line in enumerate(text.split("\n") if _HEADING.search(text) else (), 1):
        if _HEADING.search(line) and _is_heading(heading_of(line)[1]):
            delimiter, names = heading_of(line)
        elif names and _is_row(line, delimiter):
            cells = cells_of(line, delimiter)
            if any(cells[len(names) :]) or any(names[len(cells) :]):
                problem = f"llama-bench's row has {len(cells)} cells, and its heading {len(names)}"
                raise BadFileError(path, number, f"{problem}. {ROW_ADVICE}")
            row = {_KEYS.get(name, name): cell for name, cell in zip(names, cells, strict=False) if name}
            if not row.get("model_type", "not given"):  # A spreadsheet's row of totals.
                continue
            row = row if "avg_ts" in row else _of_markdown(path, number, row)
            yield number, row | {name: row[name].replace(",", ".") for name in ("avg_ts", "stddev_ts") if name in row}
        elif delimiter == "|" and line.startswith(("build:", "#")):
            names = []


def _is_heading(names: list[str]) -> bool:
    return {"n_prompt", "n_gen", "avg_ts"} <= set(names) or {"model", "test", "t_s"} <= set(names)


def _is_row(line: str, delimiter: str) -> bool:
    """A log's line may have a comma or two. A row that was cut off is still a row."""
    if not re.search(r"\w", line) or line.startswith("#"):
        return False
    return line.lstrip().startswith("|" if delimiter == "|" else '"') or line.count(delimiter) > 10


def _of_markdown(path: Path, line: int, row: dict[str, str]) -> dict[str, str]:
    test, speed = _TEST.fullmatch(row.pop("test")), _SPEED.fullmatch(row.pop("t_s"))
    if not (test and speed):
        raise BadFileError(path, line, f"llama-bench's row should end like `tg128 | 31.60 ± 0.20`. {ROW_ADVICE}")
    return row | test.groupdict("0") | speed.groupdict()
