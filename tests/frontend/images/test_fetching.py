"""Fetching images, between two web servers of which only one is allowed."""

import asyncio
import gzip
import itertools
import time

import pytest

from shoal import RequestError, SamplingParams, ShoalError
from shoal.batch.config import BatchConfig
from shoal.config import ServeConfig
from shoal.frontend.chat.request import ChatRequest
from shoal.frontend.images import fetching
from shoal.frontend.images.media_domains import MediaDomains
from tests.frontend.images.helpers import request_of
from tests.pictures import file_of, image_part, noise, reply, user, web_server

PICTURE = noise(256, 256)
FILE = file_of(PICTURE)


@pytest.fixture
def allowed():
    with web_server() as server:
        server.pages["/a.png"] = reply(FILE)
        yield server


@pytest.fixture
def other():
    with web_server() as server:
        server.pages["/a.png"] = reply(FILE)
        yield server
    assert server.requests == []


@pytest.fixture
def fetch(chat_of, allowed):
    chat = chat_of().fetching_from(MediaDomains([allowed.host]))
    return lambda *urls: request_of(chat, user(*map(image_part, urls))).images


def test_an_image_is_fetched_with_no_proxy_password_or_cookie(
    chat_of, allowed, other, monkeypatch, tmp_path
):
    (netrc := tmp_path / "netrc").write_text("machine localhost login me password secret\n")
    for name, value in {"NETRC": netrc, "http_proxy": other.url, "no_proxy": ""}.items():
        monkeypatch.setenv(name, str(value))
    allowed.pages["/old"] = reply(b"", 302, location="a.png", set_cookie="a=b")

    async def within_a_loop():
        host = f"localhost:{allowed.server_port}"  # aiohttp keeps no cookie from an address anyway
        chat = chat_of().fetching_from(MediaDomains([host]))
        return request_of(chat, user(image_part(f"http://{host}/old"))).images

    [image] = asyncio.run(within_a_loop())
    assert image.pixels == PICTURE.tobytes()
    assert [(each["authorization"], each["cookie"]) for each in allowed.requests] == [
        (None, None)
    ] * 2


def test_only_allowed_hosts_are_asked(fetch, allowed, other, chat_of, tmp_path):
    (file := tmp_path / "a.png").write_bytes(FILE)
    for url, cause in {
        f"{other.url}/a.png": "isn't in allowed_media_domains",
        f"{other.url}/a.png?{allowed.host}": "isn't in allowed_media_domains",
        f"http://localhost:{allowed.server_port}/a.png": "isn't in allowed_media_domains",
        f"http://{allowed.host}@{other.host}/a.png": "user name or password",
        f"ftp://{allowed.host}/a.png": "http",
        "http://[": "isn't valid",
        file.as_uri(): "http",
    }.items():
        with pytest.raises(RequestError, match=cause):
            fetch(f"{allowed.url}/a.png", url)
        assert allowed.requests == []
        allowed.pages["/away"] = reply(b"", 307, location=url)
        with pytest.raises(RequestError, match=f"is redirected to .*{cause}"):
            fetch(f"{allowed.url}/away")
        allowed.requests.clear()
    with pytest.raises(RequestError, match="reads no files"):
        fetch(str(file))
    with pytest.raises(RequestError, match="isn't in allowed_media_domains"):
        request_of(chat_of(), user(image_part(f"{other.url}/a.png")))


def drip():
    for _ in range(100):
        time.sleep(0.05)
        yield b"\0"


def drip_headers(handler):
    handler.wfile.write(b"HTTP/1.0 200 OK\r\n")
    for _ in drip():
        handler.wfile.write(b"x")


@pytest.mark.parametrize(
    ("page", "cause"),
    [
        (reply(b"", 404), "it answered 404"),
        (reply(b"", 302, location="/bad"), "redirected over 3 times"),
        (reply(b"<html>"), "isn't a JPEG"),
        (reply(FILE, content_length=len(FILE) + 1), "couldn't be fetched"),
        (reply(b"", content_length=1 << 30), "is over 20 MiB"),
        (reply(itertools.repeat(bytes(1 << 20))), "is over 20 MiB"),
        (reply(gzip.compress(FILE), content_encoding="gzip"), "it compressed its answer"),
        (reply(drip()), "took over 0.3 s"),
        (drip_headers, "took over 0.3 s"),
    ],
)
def test_a_bad_answer_is_refused(page, cause, fetch, allowed, monkeypatch):
    if "took" in cause:
        monkeypatch.setattr(fetching, "FETCH_SECONDS", 0.3)
    allowed.pages["/bad"] = page
    with pytest.raises(RequestError, match=f"message 0 has an image that .*{cause}") as refusal:
        fetch(f"{allowed.url}/bad?signature=secret")
    assert "secret" not in str(refusal.value)


def test_downloads_share_a_limit(fetch, allowed):
    allowed.pages["/large"] = reply(bytes(17 << 20))
    with pytest.raises(RequestError, match="over 64 MiB in all"):
        fetch(*[f"{allowed.url}/large"] * 4)


def test_truncation_fetches_an_image_once(chat_of, allowed):
    chat = chat_of(context=300).fetching_from(MediaDomains([allowed.host]))
    turn = [user(image_part(f"{allowed.url}/a.png")), {"role": "assistant", "content": "Yes."}]
    request = chat.truncated(ChatRequest.read([*turn * 4, turn[0]]), SamplingParams())
    chat.open_replies(request, SamplingParams())
    assert len(allowed.requests) == 5


def test_a_host_must_match_whole():
    domains = MediaDomains(["Images.Example", "other.example:443", "[::1]"])
    for url in ("https://IMAGES.example:81/a", "https://other.example/a", "http://[::1]/a"):
        assert domains.checked(url).path == "/a"
    for host in ("a.images.example", "images.example.org", "myimages.example", "other.example"):
        with pytest.raises(ValueError, match="isn't in allowed_media_domains"):
            domains.checked(f"http://{host}/a")


@pytest.mark.parametrize(
    ("kind", "rest"), [(ServeConfig, {}), (BatchConfig, {"input": "in", "output": "out"})]
)
def test_a_config_checks_its_hosts(kind, rest):
    def hosts(given):
        options = {"model": "m", "allowed_media_domains": given} | rest
        return kind.parse(options).allowed_media_domains

    for given in ("[::1],a.org, b:9", ["[::1]", "a.org,b:9"], ['["[::1]", "a.org"]', "b:9"]):
        assert hosts(given) == ("[::1]", "a.org", "b:9")
    for entry in ("*", "*.example", "https://images.example", "images.example/a", "a:99999"):
        with pytest.raises(ShoalError, match=r"option allowed_media_domains: '.*' is not a host"):
            hosts(f"a.org,{entry}")
