"""The committed folder: a file for each measurement and machine, and one for each list of packages."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pytest_llmperf.machine.packages import digest
from pytest_llmperf.machine.text_files import BadFileError, exists, read_text, write_atomically
from pytest_llmperf.records.limits import MAX_FILE_BYTES
from pytest_llmperf.records.measurement import DIGEST, Key, Machine, Packages, label
from pytest_llmperf.store import baseline_file, environment_file, names
from pytest_llmperf.store.baseline_file import Baseline

_OUR_FILE = re.compile(r"[a-z0-9_-]*-[0-9a-f]{10}(\.[a-z0-9_-]*-[0-9a-f]{10})?\.json")


@dataclass(frozen=True)
class Store:
    folder: Path

    def path(self, key: Key, machine: Machine) -> Path:
        return self.folder / names.machine_folder(machine) / names.file_name(key)

    def find(self, key: Key, machine: Machine) -> Baseline | None:
        path = self.path(key, machine)
        if not exists(path):
            return None
        baseline = baseline_file.read(path)
        if baseline.key != key:
            raise BadFileError(path, None, f"holds the baseline of {label(baseline.key)}. {baseline_file.ADVICE}")
        return baseline

    def on_any_machine(self, key: Key) -> list[Baseline]:
        return [baseline_file.read(path) for path in sorted(self.folder.glob(f"*/{names.file_name(key)}"))]

    def of_test(self, test_id: str, machine: Machine | None = None) -> set[Path]:
        folder = names.machine_folder(machine) if machine else "*"
        return set(self.folder.glob(f"{folder}/{names.stem_of_test(test_id)}.*json"))

    def files(self, machine: Machine | None = None) -> list[Path]:
        """Only ours: other tools keep their baselines in a folder of this name too."""
        folder = names.machine_folder(machine) if machine else "*"
        return sorted(path for path in self.folder.glob(f"{folder}/*.json") if _OUR_FILE.fullmatch(path.name))

    def of_tests(self, test_ids: Iterable[str]) -> list[Path]:
        stems = set(map(names.stem_of_test, test_ids))
        return [path for path in self.files() if path.name.partition(".")[0] in stems]

    def verify(self, test_ids: Iterable[str]) -> None:
        """Read every file of these tests, so that a damaged one is reported before any model loads."""
        for environment in {baseline_file.read(path).environment for path in self.of_tests(test_ids)}:
            self.packages(environment)

    def packages(self, environment: str | None) -> Packages | None:
        path = self._environment_path(str(environment))
        return environment_file.read(path) if exists(path) else None

    def save(self, baseline: Baseline, packages: Packages) -> Path:
        assert baseline.machine is not None
        path, text = self.path(baseline.key, baseline.machine), baseline_file.render(baseline)
        if len(text.encode(errors="backslashreplace")) > MAX_FILE_BYTES:
            raise BadFileError(
                path, None, f"would pass the limit of {MAX_FILE_BYTES >> 20} MiB. Record fewer tokens or trials."
            )
        # The package list goes first, so that no baseline ever names one that is missing.
        environment = self._environment_path(digest(packages))
        if not exists(environment):
            write_atomically(environment, environment_file.render(packages))
        write_atomically(path, text)
        return path

    def unused_environments(self, without: Iterable[Path] = ()) -> Iterator[Path]:
        """Package lists that no baseline names, once those in `without` are gone."""
        named: set[str] = set()
        for path in set(self.files()) - set(without):
            # By pattern, so that a file with a conflict or a newer format keeps its lists too.
            named.update(re.findall(f'"({DIGEST})"', read_text(path)))
        return (
            path for path in sorted(self.folder.glob(f"{environment_file.FOLDER}/*.json")) if path.stem not in named
        )

    def _environment_path(self, environment: str) -> Path:
        return self.folder / environment_file.FOLDER / f"{environment}.json"
