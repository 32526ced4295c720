"""A relay before a server, which times each request by one clock and one rule, whichever client sent it."""

import asyncio
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass

# A client that sends nothing for so long has ended its run.
PAUSE_S = 0.3


@dataclass
class Seen:
    start_s: float
    first_s: float | None = None
    end_s: float | None = None


@contextmanager
def relay(port):
    """Gives its own port, and the list that it fills."""
    seen = []

    async def connection(from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", port)
        mine = [Seen(0)]

        def sent(data):
            if data.startswith(b"POST"):
                mine.append(Seen(time.perf_counter()))
                seen.append(mine[-1])

        def received(data):
            if b"data: {" in data:
                mine[-1].end_s = time.perf_counter()
                mine[-1].first_s = mine[-1].first_s or mine[-1].end_s

        await asyncio.gather(copy(from_client, to_server, sent), copy(from_server, to_client, received))

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(asyncio.start_server(connection, "127.0.0.1", 0))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    try:
        yield server.sockets[0].getsockname()[1], seen
    finally:
        loop.call_soon_threadsafe(server.close)


async def copy(reader, writer, note):
    with suppress(ConnectionError):
        while data := await reader.read(65536):
            note(data)
            writer.write(data)
    writer.close()


def runs(seen, least):
    """The answered requests of each run, from the first that overlaps another."""
    found, end_s = [], 0
    for each in (each for each in seen if each.end_s):
        if each.start_s > end_s + PAUSE_S:
            found.append([])
        if len(found[-1]) == 1 and each.start_s > end_s:
            found[-1].clear()
        found[-1].append(each)
        end_s = max(end_s, each.end_s)
    return [run for run in found if len(run) >= least]
