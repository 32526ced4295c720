"""A server that we start, wait for and stop."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import psutil
from msgspec.structs import replace

from pytest_llmperf.backends.engines.openai.connection import Connection
from pytest_llmperf.backends.engines.openai.engine import ServerEngine
from pytest_llmperf.backends.protocol import Reply, Request
from pytest_llmperf.machine import process_trees
from pytest_llmperf.machine.server_process import ServerProcess, free_port
from pytest_llmperf.records import privacy
from pytest_llmperf.records.errors import InputError, InvalidMeasurementError
from pytest_llmperf.records.measurement import LOG_LINE, Setup
from pytest_llmperf.records.model_spec import ModelSpec
from pytest_llmperf.records.samples import IN_A_SERVER, Memory

_PORT = "{port}"
_LOADING = (502, 503)
_POLL_S = 0.02
# A process that has dropped its connections takes a moment more to end.
_DYING_S = 0.5
_SIGNS_OF_A_CRASH = ("stream_cut", "bad_stream", "server_unreachable")
_LONGEST_LINE = 300


class ServedEngine(ServerEngine):
    def __init__(self, spec: ModelSpec, command: Sequence[str], ready_s: float) -> None:
        port, address = str(free_port()), spec.options.get("base_url")
        if address is None and not any(_PORT in word for word in command):
            raise InputError(
                f'The server\'s command must say where to listen. Put {_PORT} in the command, as in "--port", '
                f'"{_PORT}".'
            )
        address = str(address or f"http://127.0.0.1:{_PORT}/v1").replace(_PORT, port)
        super().__init__(spec, Connection(address, spec.options.get("api_key_env")))
        if not self._connection.is_local:
            raise InputError(
                "serve() starts a server on this machine, but base_url names another host. Leave out base_url, or use "
                "load()."
            )
        self._shown, self._secrets = privacy.of_command(command)
        self._words = [word.replace(_PORT, port) for word in command]
        self._measurements = 0
        if self._connection.get("models", _DYING_S):
            raise InvalidMeasurementError(
                "server_died",
                f"Another server already listens on this port. Put {_PORT} in the command to get a free one.",
            )
        self._process = ServerProcess(self._words, self._shown[0])
        try:
            self._await(ready_s)
        except BaseException:
            self.close()
            raise
        # `docker run` and `ssh` only pass the command on, and what then serves is out of our sight.
        self._is_ours = self._connection.port in process_trees.ports(self.processes())
        self._ready_bytes = process_trees.resident_bytes(self.processes())

    def generate(self, request: Request, on_step: Callable[[Sequence[int]], None]) -> Reply:
        try:
            return super().generate(request, on_step)
        except InvalidMeasurementError as error:
            self.require_alive(_DYING_S if error.reason in _SIGNS_OF_A_CRASH else 0)
            raise

    def require_alive(self, within_s: float = 0) -> None:
        if (code := self._process.exit_code(within_s)) is not None:
            how = f"was ended by signal {-code}" if code < 0 else f"exited with code {code}"
            raise self._failure("server_died", f"The server {how}.") from None

    def processes(self) -> list[psutil.Process]:
        return self._process.tree()

    def loaded(self) -> process_trees.ServerFiles:
        return process_trees.loaded(self.processes(), self._words)

    def peak_memory(self, generate: Callable[[], object]) -> Memory:
        """Leaves out what earlier measurements left in the server's caches.

        They have also touched pages that this measurement would have, so their number is a part of the source.
        """
        added, _ = process_trees.most_added(lambda: process_trees.resident_bytes(self.processes()), generate)
        earlier = f", after {self._measurements} other measurements" if self._measurements else ""
        return Memory(self._ready_bytes + added, IN_A_SERVER + earlier)

    def forget(self) -> None:
        self._measurements += 1

    def describe(self) -> Setup:
        setup = super().describe()
        settings = {**setup.settings, "command": " ".join(self._shown)}
        return replace(setup, settings=settings, server="started" if self._is_ours else "local")

    def close(self) -> None:
        super().close()
        self._process.close()

    def _await(self, ready_s: float) -> None:
        end_s = time.monotonic() + ready_s
        while not self._has_loaded(max(end_s - time.monotonic(), _POLL_S)):
            self.require_alive(_POLL_S)
            if time.monotonic() > end_s:
                raise self._failure(
                    "server_not_ready", f"The server was not ready after {ready_s:g} s. Raise ready_s=."
                )
        # Ollama loads its model on the first request. If that fails, the measurement will say why.
        self._connection.limit_waits(max(end_s - time.monotonic(), 1))
        with suppress(InvalidMeasurementError):
            super().generate(Request([[0]], 1, {}), lambda _: None)
        self._connection.limit_waits(None)
        self.require_alive()
        if time.monotonic() > end_s:
            raise self._failure("server_not_ready", f"The server gave no answer within {ready_s:g} s. Raise ready_s=.")

    def _has_loaded(self, timeout_s: float) -> bool:
        """Some builds of llama-server list their model while it loads, so /health is asked too, where it exists."""
        listed = self._connection.get("models", timeout_s)
        health = listed and self._connection.get("/health", timeout_s)
        return bool(listed) and all(answer[0] not in _LOADING for answer in (listed, health) if answer)

    def _failure(self, reason: str, sentence: str) -> InvalidMeasurementError:
        lines = self._prompts.left_out_of("\n".join(self._process.end_of_log()), self._secrets).splitlines()
        log = "".join(f"{LOG_LINE}{line:.{_LONGEST_LINE}}" for line in lines)
        return InvalidMeasurementError(
            reason, f"{sentence} {'The end of its log:' if log else 'Its log is empty.'}{log}"
        )
