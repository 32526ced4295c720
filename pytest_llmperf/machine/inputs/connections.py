"""Whether a test talks to a service outside the worker's own processes. Our own client and a hub do not count."""

import os
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import NamedTuple

import psutil

from pytest_llmperf.machine import process_trees
from pytest_llmperf.machine.inputs.watching import Watch
from pytest_llmperf.machine.startup import llmperf_audit as audit

# Two fields of Linux's struct tcp_info: the milliseconds since data was last sent, and last received.
_IDLE_MS = struct.Struct("44xI4xI")


class Moment(NamedTuple):
    mark: int
    clock_s: float


def now(watch: Watch) -> Moment:
    return Moment(watch.mark(), time.monotonic())


def any_since(watch: Watch, moment: Moment) -> bool:
    """Python code notes each connection that it makes. A connection of native code shows only while it is open."""
    if watch.noted("connected", since=moment.mark):
        return True
    hubs = watch.noted("hub")
    places = (audit.service_at(address, watch.were_listening) for address in _in_use(moment.clock_s))
    return any(place and place not in hubs for place in places)


def _in_use(since_s: float) -> Iterator[object]:
    """The peers of the sockets used since then. A child's socket or a Unix socket always counts as used."""
    own, *children = process_trees.of(os.getpid())
    for child in children:
        with suppress(psutil.Error, OSError):
            yield from (tuple(each.raddr) for each in child.net_connections("tcp") if each.status == "ESTABLISHED")
    with suppress(psutil.Error, OSError):
        for descriptor in [each.fd for each in own.net_connections("all") if each.type == socket.SOCK_STREAM]:
            with suppress(OSError), closing(_borrowed(descriptor)) as opened:
                if _idle_s(opened) < time.monotonic() - since_s:
                    yield opened.getpeername()


def _borrowed(descriptor: int) -> socket.SocketType:
    """A copy of the user's socket. Under a default time-out, making the copy would leave the socket non-blocking."""
    was_blocking, opened = os.get_blocking(descriptor), socket.SocketType(fileno=os.dup(descriptor))
    os.set_blocking(descriptor, was_blocking)
    return opened


def _idle_s(opened: socket.SocketType) -> float:
    with suppress(OSError, AttributeError, struct.error):
        return float(min(_IDLE_MS.unpack(opened.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _IDLE_MS.size)))) / 1e3
    return 0.0
