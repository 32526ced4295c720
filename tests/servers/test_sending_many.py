"""What goes over the wire under load. Every address is on loopback, and some are only taken for remote."""

import asyncio
import os
import socketserver
import threading
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest

from pytest_llmperf import InputError
from pytest_llmperf.backends import ModelSpec
from pytest_llmperf.backends.engines import openai
from pytest_llmperf.backends.failure import Failure
from pytest_llmperf.backends.protocol import Request
from pytest_llmperf.measure.load import senders
from pytest_llmperf.measure.load.chats import Question
from pytest_llmperf.measure.load.log import RequestLog
from support.servers import DONE, chunk, refusing, scripted

KEY = "sk-very-secret-0123456789"
ANSWER = [chunk(content="error"), chunk("length"), DONE]


@pytest.fixture(autouse=True)
def remote(monkeypatch):
    monkeypatch.setattr(openai.connection, "_is_loopback", lambda _: False)
    monkeypatch.setenv("MY_KEY", KEY)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


def send_one(url, **options):
    async def send():
        subject = SimpleNamespace(request=lambda: Request([[0]], 1, {}))
        async with senders.to_server(engine, [subject], 30, RequestLog()) as ask:
            answer = await ask(Question(0, 0, 0, 0))
            return answer if isinstance(answer, Failure) else None

    with closing(openai.load(ModelSpec("m", "openai", options={"base_url": url, **options}))) as engine:
        return asyncio.run(send())


@contextmanager
def answering(head):
    """Its address, and the heads of the requests that it got."""
    heads = []

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            heads.append(b"".join(iter(lambda: self.rfile.readline() or b"\r\n", b"\r\n")).decode())
            self.wfile.write(f"HTTP/1.1 {head}\r\nConnection: close\r\nContent-Length: 0\r\n\r\n".encode())
            self.rfile.read()

    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}", heads
        finally:
            server.shutdown()


@pytest.mark.parametrize("entry", ["default", "machine 127.0.0.1"])
@pytest.mark.parametrize(("options", "sent"), [({}, None), ({"api_key_env": "MY_KEY"}, f"Bearer {KEY}")])
def test_netrc_is_not_read(monkeypatch, tmp_path, entry, options, sent):
    (tmp_path / "netrc").write_text(f"{entry} login me password made-up\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with scripted(lambda _: ANSWER) as server:
        assert send_one(server.url, **options) is None
    assert server.requests[0]["headers"].get("Authorization") == sent


@pytest.mark.parametrize(("variable", "form"), [("HTTP_PROXY", "http://{}"), ("http_proxy", "{}"), ("ALL_PROXY", "{}")])
def test_a_proxy_is_used_unless_the_server_is_exempt(monkeypatch, variable, form):
    with scripted(lambda _: ANSWER) as server, answering("502 X") as (proxy, heads):
        monkeypatch.setenv(variable, form.format(proxy))
        assert send_one(server.url) == Failure("HTTP 502")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert send_one(server.url) is None
    assert [head.split()[1] for head in heads] == [f"{server.url}/completions"]


@pytest.mark.parametrize(("login", "sent"), [("", False), ("me:pw@", True)])
def test_a_tunnels_proxy_gets_its_own_password_and_never_the_key(monkeypatch, login, sent):
    with refusing() as url, answering("502 X") as (proxy, heads):
        monkeypatch.setenv("HTTPS_PROXY", f"http://{login}{proxy}")
        assert send_one(url.replace("http", "https"), api_key_env="MY_KEY")
    assert heads[0].startswith("CONNECT")
    assert (KEY in heads[0], "Proxy-Authorization: Basic bWU6cHc=" in heads[0]) == (False, sent)


def test_a_socks_proxy_is_refused(monkeypatch):
    from pytest_llmperf.backends.engines.openai import many

    with refusing() as url:
        monkeypatch.setenv("ALL_PROXY", url.replace("http", "socks5"))
        with pytest.raises(InputError, match="SOCKS"):
            asyncio.run(many.opened(lambda _: url, dict, is_local=False).__aenter__())


def test_a_refusal_reaches_its_user_at_once():
    with answering("429 X\r\nRetry-After: 7") as (address, _):
        assert send_one(f"http://{address}/v1") == Failure("HTTP 429", "7")
    with scripted(lambda _: [{"error": "Model is overloaded"}]) as server:
        assert send_one(server.url) == Failure("server_error")
