"""Runs a command within an old side's limits, which Linux then holds all of its native code and children to.

As a script: `landlock.py COMMAND...`. It takes no privileges. The calls are those of landlock(7).
"""

import ctypes
import os
import struct
import sys
from collections.abc import Collection, Iterator

_CREATE, _ADD, _RESTRICT, _NO_NEW_PRIVILEGES = 444, 445, 446, 38
_BENEATH, _PORT = 1, 2
_WRITE, _READ, _MOVE, _TRUNCATE, _UNIX_SOCKET = 1 << 1, 1 << 2, 1 << 13, 1 << 14, 1 << 16
_MAKE_AND_REMOVE = 0b111111111 << 4
_CONNECT = _SIGNALS = 1 << 1
# Of PostgreSQL, MySQL, SQL Server, Redis, memcached, MongoDB, Cassandra, Elasticsearch, Neo4j, Qdrant, Milvus, Kafka
# and AMQP. Landlock knows ports and no hosts, so these stand for the services of other machines.
_DATABASES = {5432, 3306, 1433, 6379, 11211, 27017, 9042, 9200, 7687, 6333, 6334, 19530, 9092, 5672}


def version() -> int:
    """The version of the kernel's Landlock interface, or 0 if it has none."""
    return max(0, ctypes.CDLL(None).syscall(_CREATE, None, 0, 1)) if sys.platform == "linux" else 0


def all_but(left_out: Collection[str], top: str = "/") -> Iterator[str]:
    """Landlock can only allow, so this lists the rest of `top` in as few paths as it takes."""
    on_the_way = set()
    for path in left_out:
        while path != "/" and (path := os.path.dirname(path)) not in on_the_way:
            on_the_way.add(path)
    waiting = [top]
    while waiting:
        if (path := waiting.pop()) in on_the_way and os.access(path, os.R_OK):
            waiting += [each.path for each in os.scandir(path) if not each.is_symlink()]
        elif path not in left_out:
            yield path


def _restrict(limits: dict[str, list[str]], services: list[str]) -> None:
    library, known = ctypes.CDLL(None, use_errno=True), version()
    changes = _WRITE | _MAKE_AND_REMOVE | _MOVE * (known >= 2) | _TRUNCATE * (known >= 3)
    sockets = [os.path.realpath(each) for each in services if each.startswith("/")] if known >= 9 else []
    on_files = changes | _READ * ("hide" in limits) | _UNIX_SOCKET * bool(sockets)
    on_ports = _CONNECT * (known >= 4 and "port" in limits)
    rules = library.syscall(_CREATE, struct.pack("QQQ", on_files, on_ports, _SIGNALS * (known >= 6)), 24, 0)
    for rights, paths in (
        (on_files, limits["write"]),
        (on_files & (_WRITE | _TRUNCATE), limits["device"]),
        (_READ, all_but(set(limits["hide"])) if "hide" in limits else ()),
        (_UNIX_SOCKET, all_but(set(sockets)) if sockets else ()),
    ):
        for path in filter(os.path.exists, paths):
            try:
                opened = os.open(path, os.O_PATH)
            except OSError:  # It has gone meanwhile.
                continue
            allowed = rights if os.path.isdir(path) else rights & ~(_MAKE_AND_REMOVE | _MOVE)
            library.syscall(_ADD, rules, _BENEATH, struct.pack("=Qi", allowed, opened), 0)
            os.close(opened)
    if on_ports:
        closed = ({int(each) for each in services if each.isdecimal()} | _DATABASES) - set(map(int, limits["port"]))
        for port in set(range(2**16)) - closed:
            library.syscall(_ADD, rules, _PORT, struct.pack("QQ", _CONNECT, port), 0)
    if library.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0) or library.syscall(_RESTRICT, rules, 0):
        sys.exit(f"Landlock cannot confine the old side: {os.strerror(ctypes.get_errno())}.")


if __name__ == "__main__":
    _audit = __import__("llmperf_audit")
    _limits = _audit.read_limits()
    _all = _audit.listening() if "port" in _limits else []
    _restrict(_limits, [each for each in _all if _audit.service_at(each, _all)])
    os.execvp(sys.argv[1], sys.argv[1:])
