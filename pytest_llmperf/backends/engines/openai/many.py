"""Many requests at once. aiohttp reads a chunk far more cheaply than httpx, so one core can follow hundreds."""

import errno
import resource
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import cache
from types import SimpleNamespace

from pytest_llmperf.backends.engines.openai.connection import Post
from pytest_llmperf.records.errors import InvalidMeasurementError, UnavailableError

try:
    import aiohttp
except ModuleNotFoundError:
    raise UnavailableError("A server under load needs aiohttp. Install it with: pip install aiohttp") from None

# Beyond so many, a request waits here, on its clock.
_MOST_OPEN = 4096
_LONGEST_ANSWER = 64 * 2**20
_OUR_LIMITS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL)


@asynccontextmanager
async def opened(
    url_of: Callable[[str], str], headers: Callable[[], Mapping[str, str]], *, is_local: bool
) -> AsyncIterator[Post]:
    _allow_files(2 * _MOST_OPEN)
    url_of, trace = cache(url_of), aiohttp.TraceConfig()
    trace.on_connection_reuseconn.append(_note_reuse)

    async def post(path: str, body: bytes, on_part: Callable[[bytes], None]) -> str | None:
        state = SimpleNamespace(is_reused=False)
        try:
            async with session.post(
                url_of(path), data=body, allow_redirects=False, trace_request_ctx=state
            ) as response:
                state.is_reused = False
                if response.status != 200:
                    return f"HTTP {response.status}"
                async for part in response.content.iter_any():
                    on_part(part)
                    if response.content.total_bytes > _LONGEST_ANSWER:
                        return "bad_stream"
                return None
        except (aiohttp.ClientError, OSError) as error:
            is_ours = getattr(error, "errno", None) in _OUR_LIMITS
            reason = "server_unreachable" if isinstance(error, aiohttp.ClientConnectorError) else "stream_cut"
        if is_ours:
            raise InvalidMeasurementError(
                "client_bound", "This machine ran out of sockets. Lower the load, or raise ulimit -n."
            )
        # llama-server closes a connection after a stream without saying so, and a request can cross that close.
        return await post(path, body, on_part) if state.is_reused else reason

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=_MOST_OPEN),
        headers=headers(),
        timeout=aiohttp.ClientTimeout(),
        trust_env=not is_local,
        cookie_jar=aiohttp.DummyCookieJar(),
        trace_configs=[trace],
    ) as session:
        yield post


async def _note_reuse(_session: object, context: SimpleNamespace, _event: object) -> None:
    context.trace_request_ctx.is_reused = True


def _allow_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        if 0 <= soft < count:
            resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
