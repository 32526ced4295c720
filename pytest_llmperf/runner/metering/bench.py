"""What the tests of one process share."""

from dataclasses import dataclass, field

from pytest_llmperf.backends.pool import Pool
from pytest_llmperf.measure.lengths import LengthsMet
from pytest_llmperf.records.measurement import Key, Measurement
from pytest_llmperf.runner.settings import Settings


@dataclass
class Bench:
    settings: Settings
    pool: Pool
    earlier: dict[Key, Measurement] = field(default_factory=dict)
    """What has been measured so far."""
    met: LengthsMet = field(default_factory=LengthsMet)
    timing_over: bool = False
    """Tracing GPU kernels leaves every later launch in the process slower, so it waits until all tests are timed.
    The tests that need it then run once more, and only count."""
