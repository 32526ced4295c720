"""The HTTP client. The API key stays in this file and in `many`, and reaches no message or traceback."""

import ipaddress
import json
import os
import re
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, closing, suppress
from typing import Any

import httpx

from pytest_llmperf.backends.engines.openai.stream import ErrorEvent, Stream, cut_off
from pytest_llmperf.backends.failure import Post
from pytest_llmperf.records.errors import InputError, InvalidMeasurementError, TrialTimeoutError
from pytest_llmperf.records.scrubbing import keep_private, scrub

# The trial's own time-out covers the rest.
_CONNECT_S = 10.0
_LONGEST_REFUSAL = 65_536
_LONGEST_QUOTE = 4096
_LONGEST_PAGE = 4 * 2**20
_EXAMPLE = 'options={"base_url": "http://HOST:PORT/v1"}'


class RejectedError(Exception):
    def __init__(self, status: int, text: str, invalid: InvalidMeasurementError) -> None:
        super().__init__(status)
        self.status = status
        self.text = text
        """The server's text, unscrubbed, so it must never be shown."""
        self.invalid = invalid


class Connection:
    def __init__(self, base_url: object, key_variable: object) -> None:
        self._url = _address(base_url)
        self.port = self._url.port or (443 if self._url.scheme == "https" else 80)
        self.is_local = _is_loopback(self._url.host)
        # Messages reach run files, and a gateway may have its key in the path.
        self._shown = (
            str(self._url.copy_with(raw_path=b"/", fragment=None)).rstrip("/") if self.is_local else "base_url"
        )
        self._sent: object = None
        self._key = _key(key_variable)
        keep_private(self._key)
        # Compression would hold chunks back. So may a proxy from the environment, which a local server never needs.
        self._headers = {
            "Accept": "text/event-stream",
            "Accept-Encoding": "identity",
            "Content-Type": "application/json",
        }
        self._headers |= {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self._client = httpx.Client(
            headers=self._headers,
            timeout=httpx.Timeout(None, connect=_CONNECT_S),
            trust_env=not self.is_local,
        )

    def post(self, path: str, body: Mapping[str, Any], stream: Stream, tag: str) -> None:
        """Feeds the answer to `stream`. `tag` starts the prompt, so a message that repeats it is cut there."""
        self._sent = {name: value for name, value in body.items() if name != "model"}
        try:
            return self._post(path, body, stream, tag)
        except BaseException as error:
            problem = self._explain(error, stream, tag)
        # pytest can print the locals of every frame, and httpx's hold the request's headers.
        problem.__context__ = problem.__cause__ = None
        raise problem.with_traceback(None)

    def get(self, path: str, timeout_s: float) -> tuple[int, str] | None:
        """The status and the start of the body, or `None` on an error. A path with a leading slash is outside /v1."""
        base = self._url.path.rstrip("/")
        url = self._url.copy_with(path=base.removesuffix("/v1") + path) if path.startswith("/") else self._url_of(path)
        with (
            suppress(httpx.HTTPError),
            self._client.stream("GET", url, timeout=timeout_s, headers={"Accept": "*/*"}) as response,
        ):
            return response.status_code, next(response.iter_text(_LONGEST_PAGE), "")
        return None

    def limit_waits(self, seconds: float | None) -> None:
        self._client.timeout = httpx.Timeout(seconds, connect=_CONNECT_S)

    def many_at_once(self) -> AbstractAsyncContextManager[Post]:
        from pytest_llmperf.backends.engines.openai import many

        return many.opened(lambda path: str(self._url_of(path)), lambda: self._headers, is_local=self.is_local)

    def close(self) -> None:
        self._client.close()

    def _post(self, path: str, body: Mapping[str, Any], stream: Stream, tag: str) -> None:
        with closing(
            self._send(self._client.build_request("POST", self._url_of(path), content=json.dumps(body)))
        ) as response:
            if response.is_success:
                return stream.read(response.iter_bytes())
            text = next(response.iter_text(_LONGEST_REFUSAL), "")
        raise RejectedError(response.status_code, text, self._refusal(response.status_code, text, tag))

    def _url_of(self, path: str) -> httpx.URL:
        return self._url.copy_with(path=f"{self._url.path.rstrip('/')}/{path}")

    def _send(self, request: httpx.Request) -> httpx.Response:
        """llama-server closes a connection after a stream without saying so, and a request can cross that close."""
        with suppress(httpx.RemoteProtocolError, httpx.ReadError, httpx.WriteError):
            return self._client.send(request, stream=True)
        return self._client.send(request, stream=True)

    def _explain(self, error: BaseException, stream: Stream, tag: str) -> BaseException:
        if isinstance(error, ErrorEvent):
            said = self._quoted(str(error), tag)
            return InvalidMeasurementError(
                "server_error", f"The server sent an error: {said}. Look in the server's log."
            )
        if isinstance(error, TrialTimeoutError):
            state = f"stalled after {stream.chunks} chunks" if stream.chunks else "sent no token"
            return InvalidMeasurementError("server_timeout", f"{self._shown} {state}. {error}")
        if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError):
            cause = self._quoted(str(error), tag) or "timed out"
            return InvalidMeasurementError(
                "server_unreachable", f"No connection to {self._shown} ({cause}). Start the server, or check base_url."
            )
        return cut_off(stream.chunks) if isinstance(error, httpx.HTTPError) else error

    def _refusal(self, status: int, text: str, tag: str) -> InvalidMeasurementError:
        start = f"{self._shown} answered HTTP {status}"
        if status in (401, 403):  # Its own words are left out, since they often hold a part of the key.
            step = "Check the key in the variable" if self._key else "Put the API key in an environment variable"
            return InvalidMeasurementError("unauthorized", f'{start}. {step} that the option "api_key_env" names.')
        if status == 429:
            return InvalidMeasurementError(
                "rate_limited",
                f"{start}, so the times would include waits for its rate limit. Raise the rate limit, or lower "
                "trials=.",
            )
        step = (
            "Look in the server's log."
            if status >= 500
            else "Check the model's name, generate= and that base_url ends in /v1."
        )
        return InvalidMeasurementError("server_error", f"{start}: {self._quoted(text, tag) or 'no reason'}. {step}")

    def _quoted(self, text: str, tag: str) -> str:
        with suppress(ValueError, RecursionError):
            found = json.loads(text)
            for name in ("error", "message"):
                found = found.get(name, found) if isinstance(found, dict) else found
            text = "no reason" if isinstance(found, dict) and "choices" in found else str(found)
        address = self._url.host, self._url.path.split("/"), [*self._url.params.values()]
        text = scrub(text.partition(tag)[0][:_LONGEST_QUOTE], self._sent, address, self._key)
        return " ".join(text.split())[:200].rstrip(".")


def _address(base_url: object) -> httpx.URL:
    if base_url is None:
        raise InputError(f"The openai backend has no default address. Give it {_EXAMPLE}.")
    try:
        url = httpx.URL(str(base_url).strip())
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise InputError(f"base_url is not an HTTP address. Write it as in {_EXAMPLE}.")
    if url.userinfo:
        raise InputError(
            "base_url must not hold a password. Put the API key in an environment variable, and name the variable in "
            'the option "api_key_env".'
        )
    return url


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback or ipaddress.ip_address(host).is_unspecified
    return host == "localhost"


def _key(variable: object) -> str | None:
    """No variable is read unless it is named: a key that is meant for one service must not reach another."""
    if variable is None:
        return None
    key = os.environ.get(str(variable), "").strip()
    if not key:
        # It may be the key itself, given by mistake.
        shown = f" {variable}" if re.fullmatch(r"[A-Z]+(_[A-Z0-9]+)*", str(variable)) else ""
        raise InputError(f'The variable{shown} that "api_key_env" names is not set. Set it to the API key.')
    if not (key.isascii() and key.isprintable()):
        del key
        raise InputError(f"The key in {variable} holds a character that HTTP cannot send. Copy it again.")
    return key
