"""A server of known pace, with faults to order: `python paced_server.py --port N`. It needs only Python."""

import argparse
import asyncio
import json
import os
import re
import threading
import time
import zlib
from contextlib import suppress

HEAD = b"HTTP/1.1 %d X\r\nTransfer-Encoding: chunked\r\n\r\n"
parser = argparse.ArgumentParser()
parser.add_argument("--port", type=int)
parser.add_argument("--first", type=float, default=0.03, help="seconds until the first token")
parser.add_argument("--gap", type=float, default=0.005, help="and between the later ones")
parser.add_argument("--parallel", type=int, default=10**6)
parser.add_argument("--late-among-others", type=int, default=0)
parser.add_argument("--stall", type=float, default=0, help="seconds in every five")
parser.add_argument("--fail-every", type=int, default=0)
parser.add_argument("--keep", type=int, default=0, help="bytes for each token")
parser.add_argument("--keep-a-prompt", type=int, default=0, help="bytes for each new one")
parser.add_argument("--reuse", action="store_true", help="report a prompt that was kept as cached")
parser.add_argument("--die-after", type=int, default=-1, help="requests")
parser.add_argument("--loading", type=int, default=0, help="requests for /health that get 503, as all work does")
parser.add_argument("--api-key")
parser.add_argument("--spin", action="store_true", help="keep a core busy")
parser.add_argument("--load-mib", type=int, default=0, help="to hold for a while before it listens")
parser.add_argument("--encode", type=float, default=0, help="seconds for each image that it has not seen")


def framed(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def event(**fields):
    return framed(b"data: %s\n\n" % json.dumps(fields).encode())


TOKEN = event(choices=[{"index": 0, "delta": {"content": " word"}, "finish_reason": None}])


class Server:
    def __init__(self, flags):
        self.flags, self.slots = flags, asyncio.Semaphore(flags.parallel)
        self.requests = self.active = self.queued_s = 0
        self.kept, self.prompts, self.images = [], {}, set()

    async def connection(self, reader, writer):
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            while head := (await reader.readuntil(b"\r\n\r\n")).lower():
                if self.flags.loading and b"/models" not in head:
                    self.flags.loading -= b"/health" in head
                    writer.write(HEAD % 503)
                elif head.startswith(b"get"):
                    name = "vllm:request_queue_time_seconds"
                    page = f'{name}_sum{{engine="0"}} {self.queued_s}\n{name}_count{{engine="0"}} {self.requests}\n'
                    writer.write(HEAD % 200 + framed(page.encode()))
                else:
                    size = int(head.partition(b"content-length:")[2].split()[0])
                    await self.answer(json.loads(await reader.readexactly(size)), writer)
                writer.write(framed(b""))

    async def answer(self, request, writer):
        flags, count, came_s = self.flags, request["max_tokens"], time.monotonic()
        if self.requests == flags.die_after:
            print("out of memory", flush=True)
            os._exit(3)
        self.requests += 1
        if flags.fail_every and not self.requests % flags.fail_every:
            writer.write(HEAD % 500)
            return
        async with self.slots:
            self.active, self.queued_s = self.active + 1, self.queued_s + time.monotonic() - came_s
            writer.write(HEAD % 200)
            due_s = time.monotonic() + flags.first * (self.active if flags.late_among_others else 1)
            images = set(map(hash, re.findall(r"data:image[^']*", str(request))))
            due_s, self.images = due_s + flags.encode * len(images - self.images), self.images | images
            for _ in range(count):
                due_s += max(0, flags.stall - due_s % 5)
                await asyncio.sleep(due_s - time.monotonic())
                writer.write(TOKEN)
                due_s += flags.gap
            self.active -= 1
        self.kept.append(b"x" * flags.keep * count)
        usage = {"prompt_tokens": len(str(request).split()), "completion_tokens": count}
        prompt = str(request.get("prompt"))
        if flags.reuse and prompt in self.prompts:
            usage["prompt_tokens_details"] = {"cached_tokens": len(prompt.split())}
        self.prompts[prompt] = self.prompts.get(prompt) or b"x" * flags.keep_a_prompt
        writer.write(event(choices=[{"index": 0, "delta": {}, "finish_reason": "length"}], usage=usage))


def spin():
    block = bytes(2**20)
    while True:
        zlib.crc32(block)  # It lets other threads run.


async def main(flags):
    print("starting with", flags, flush=True)
    held = b"x" * (flags.load_mib << 20)
    time.sleep(0.5 * bool(held))
    del held
    if flags.spin:
        threading.Thread(target=spin, daemon=True).start()
    server = await asyncio.start_server(Server(flags).connection, "127.0.0.1", flags.port, backlog=2048)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(parser.parse_args()))
