"""Packages for the search to work on, whose versions are whole numbers."""

from pytest_llmperf.environments.pins import with_pins


class World:
    """`slow` takes the versions as keywords, with 0 for an absent package. `needs` gives what a release accepts."""

    def __init__(self, slow, needs=lambda name, version: {}, uninstallable=()):
        self._slow, self._needs, self._uninstallable = slow, needs, uninstallable
        self.measured, self.foreseen = set(), []

    def conflicts(self, packages):
        return [
            (name, other)
            for name, version in packages.items()
            for other in self._needs(name, int(version))
            if not self.accepts(packages, name, other, packages.get(other))
        ]

    def accepts(self, packages, name, other, version):
        allowed = self._needs(name, int(packages[name])).get(other) if name in packages else None
        return allowed is None or int(version or 0) in allowed

    def releases(self, name, low, high):
        return [str(number) for number in range(int(low) + 1, int(high))]

    def resolve(self, base, pins, fallback):
        if any(pin in self._uninstallable for pin in pins.items()):
            return None
        packages = with_pins(base, pins)
        free = [name for pair in self.conflicts(packages) for name in reversed(pair) if name not in pins]
        options = (packages | {name: str(number)} for name in free for number in range(1, 50))
        return next((each for each in (packages, *options) if not self.conflicts(each)), None)

    def is_slow(self, packages):
        assert not self.conflicts(packages)
        self.measured.add(frozenset(packages.items()))
        return self._slow(**numbers(packages))

    def foresee(self, coming):
        self.foreseen.append(list(coming))


def numbers(packages):
    return dict.fromkeys("abc", 0) | {name: int(version) for name, version in packages.items()}


def each_at(version):
    return dict.fromkeys("abc", str(version))


def named(edges):
    return [(change.package, change.old, change.new) for edge in edges for change in edge.changes]
