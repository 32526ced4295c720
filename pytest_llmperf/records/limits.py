"""Limits on input, well above real use."""

from numbers import Real

from pytest_llmperf.records.errors import InputError

MAX_FILE_BYTES = 256 * 2**20
MAX_NESTING = 32
# A file holds options that are nested to their own limit, some levels down.
MAX_FILE_NESTING = 2 * MAX_NESTING
MAX_PROMPT_TOKENS = 10_000_000
MAX_NEW_TOKENS = 1_000_000
MAX_BATCH_SIZE = 65_536
MAX_TRIALS = 100_000
MAX_DEPTHS = 10_000
MAX_PROMPTS = 1_000
MAX_PROMPTS_IN_FILE = 200_000
MAX_IMAGES = 64
MAX_PIXELS = 64_000_000
MAX_IMAGE_SIDE = 65_000
MAX_AUDIO_S = 3_600
MAX_ITEMS = 10**9
MAX_USERS = 1_024
MAX_RATE = 10_000
MAX_REQUESTS = 100_000
MAX_LEVELS = 32
MAX_STAGES = 100
MAX_PROCESSES = 1_000
MAX_SOURCE_FILES = 2_000
MAX_UNASKED_BYTES = 512 * 2**20
MAX_KEPT_BYTES = 5 * 2**30
MAX_UNASKED_S = 120
MAX_WAIT_US = 24 * 3600 * 10**6
LARGEST_NUMBER = 1e100


def clamp_number(number: float) -> float | str:
    """NaN and what is too large become text, and what is too small zero, so that no ratio of two can overflow."""
    if not abs(number) <= LARGEST_NUMBER:
        return str(number)
    return float(number) if abs(number) >= 1 / LARGEST_NUMBER else 0.0


def whole_number(name: str, value: object, *, least: int = 1, most: int) -> int:
    """`value`, once it is known to be an integer within the bounds."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= value.__index__() <= most:
        raise InputError(f"{name} must be a whole number from {least} to {most:,}, not {value!r:.60}.")
    return int(value.__index__())


def positive_number(name: str, value: object, *, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) <= most:
        raise InputError(f"{name} must be a number above 0 and at most {most:,}, not {value!r:.60}.")
    return float(value)
