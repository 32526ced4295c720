"""Many requests at once. aiohttp reads a chunk far more cheaply than httpx, so one core can follow hundreds."""

import errno
import resource
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import cache
from types import SimpleNamespace
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from pytest_llmperf.backends.failure import Failure, Post
from pytest_llmperf.records.errors import InputError, InvalidMeasurementError, UnavailableError

try:
    import aiohttp
except ModuleNotFoundError:
    raise UnavailableError("A server under load needs aiohttp. Install it with: pip install aiohttp") from None

# Further requests wait for a connection, and that wait counts towards their latency.
_MOST_OPEN = 4096
_LONGEST_ANSWER = 64 * 2**20
_OUR_LIMITS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL)


@asynccontextmanager
async def opened(
    url_of: Callable[[str], str], headers: Callable[[], Mapping[str, str]], *, is_local: bool
) -> AsyncIterator[Post]:
    _allow_files(2 * _MOST_OPEN)
    url_of, trace = cache(url_of), aiohttp.TraceConfig()
    proxy = None if is_local else _proxy_for(url_of(""))
    trace.on_connection_reuseconn.append(_note_reuse)

    async def post(path: str, body: bytes, on_part: Callable[[bytes], None]) -> Failure | None:
        state = SimpleNamespace(is_reused=False)
        try:
            # aiohttp would send a session's own headers to the proxy too, and so the key.
            async with session.post(
                url_of(path), data=body, headers=headers(), proxy=proxy, allow_redirects=False, trace_request_ctx=state
            ) as response:
                state.is_reused = False
                if response.status != 200:
                    return Failure(f"HTTP {response.status}", response.headers.get("Retry-After", ""))
                async for part in response.content.iter_any():
                    on_part(part)
                    if response.content.total_bytes > _LONGEST_ANSWER:
                        return Failure("bad_stream")
                return None
        except (aiohttp.ClientError, OSError) as error:
            is_ours = getattr(error, "errno", None) in _OUR_LIMITS
            reason = "server_unreachable" if isinstance(error, aiohttp.ClientConnectorError) else "stream_cut"
        if is_ours:
            raise InvalidMeasurementError(
                "client_bound", "This machine ran out of sockets. Lower the load, or raise ulimit -n."
            )
        # llama-server closes a connection after a stream without saying so, and a request can cross that close.
        return await post(path, body, on_part) if state.is_reused else Failure(reason)

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=_MOST_OPEN),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
        trace_configs=[trace],
    ) as session:
        yield post


def _proxy_for(url: str) -> str | None:
    """aiohttp's `trust_env` finds it too, but also sends the passwords in .netrc."""
    address, proxies = urlsplit(url), getproxies()
    proxy = proxies.get(address.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(address.netloc):
        return None
    if proxy.startswith("socks"):
        raise InputError(
            "under_load() cannot go through a SOCKS proxy. Use an HTTP proxy, or add the server to NO_PROXY."
        )
    return proxy if "://" in proxy else f"http://{proxy}"


async def _note_reuse(_session: object, context: SimpleNamespace, _event: object) -> None:
    context.trace_request_ctx.is_reused = True


def _allow_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        if 0 <= soft < count:
            resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
