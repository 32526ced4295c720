"""The energy that our GPUs have used, by their own counter."""

from pytest_llmperf.machine import health, nvml


class EnergyMeter:
    """Make one once the work has begun, and `read()` it before and after each trial."""

    def __init__(self, *, on_gpu: bool) -> None:
        """In a container the driver lists no process of ours. The only GPU is then taken, if the work is `on_gpu`."""
        users = {gpu.uuid: nvml.compute_pids(gpu.uuid) or set() for gpu in nvml.visible_gpus()}
        ours = health.family() if users else set()
        own = [uuid for uuid, pids in users.items() if pids & ours]
        self._gpus = own or (list(users) if on_gpu and len(users) == 1 else [])
        self._knows_users = bool(own)

    def read(self) -> int | None:
        """A running total in millijoules."""
        totals = [nvml.used_millijoules(uuid) for uuid in self._gpus]
        return sum(filter(None, totals)) if totals and all(totals) else None

    def since(self, earlier: int | None) -> int | None:
        """`None` without a counter, and while another program uses one of the GPUs."""
        now = self.read()
        return None if earlier is None or now is None or self._is_shared() else max(now - earlier, 0)

    def _is_shared(self) -> bool:
        return self._knows_users and any((nvml.compute_pids(uuid) or set()) - health.family() for uuid in self._gpus)
