"""Which files of a folder are results, each of one process."""

from pathlib import Path

from pytest_llmperf.machine.text_files import BadFileError
from pytest_llmperf.store.other_tools import aiperf

DATA = (".json", ".jsonl", ".csv")
"""Such a file must be a result. Any other may be a log or a note."""
# One run in several forms is read once, in the form that tells most.
_FORMS = (*DATA, ".md", ".txt", ".log", ".out", ".yaml", ".html")
_NO_RESULTS = (".pytorch.json", ".html", ".png", ".gguf", ".safetensors")


def files(folder: Path) -> list[Path]:
    """Of the folders within it, only those of aiperf's runs count."""
    if run := aiperf.run_in(folder):
        return [run]
    try:
        entries = sorted(each for each in folder.iterdir() if not each.name.startswith("."))
    except OSError as error:
        raise BadFileError(folder, None, f"cannot be read ({error.strerror}). Check the path.") from None
    plain = {each for each in entries if each.is_file() and not each.name.endswith(_NO_RESULTS)}
    found = (aiperf.run_in(each) if each.is_dir() else each for each in entries if each.is_dir() or each in plain)
    return [each for each in found if each and not _has_better_form(each, plain)]


def _has_better_form(path: Path, others: set[Path]) -> bool:
    better = _FORMS[: _FORMS.index(path.suffix)] if path.suffix in _FORMS else ()
    return any(path.with_suffix(suffix) in others for suffix in better if suffix in DATA)
