"""Changes to a set of packages."""

from collections.abc import Mapping

from pytest_llmperf.records.measurement import Packages

Pins = Mapping[str, str | None]
"""`None` is a package that must be absent."""


def with_pins(packages: Packages, pins: Pins) -> Packages:
    return {name: version for name, version in {**packages, **pins}.items() if version is not None}
