"""The guard on images' URLs. Only mocks on the loopback are connected to; all else is a value."""

import asyncio
import gzip
import socket

import aiohttp
import pytest
from aiohttp import web

from tests.support.loopback import serve_app
from tests.support.tls import Authority
from tgi_py.errors import Fault
from tgi_py.front.media.allowlist import AddressAllowlist
from tgi_py.front.media.fetch import fetch
from tgi_py.front.media.source import BadImage
from tgi_py.settings import Settings

PUBLIC = AddressAllowlist(["public"])
NOT_ALLOWED = r"does not fetch from \(--allow-images-from\)"


@pytest.mark.parametrize(
    "address",
    """0.0.0.0 0.1.2.3 10.0.0.1 100.64.0.1 100.100.100.200 127.0.0.1 127.255.255.254 168.63.129.16
    169.254.169.254 172.16.0.1 172.31.255.255 192.0.0.192 192.0.2.1 192.168.1.1 198.18.0.1
    224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 ::127.0.0.1 ::ffff:127.0.0.1 ::ffff:169.254.169.254
    64:ff9b::10.0.0.1 64:ff9b:1::1 2002:7f00:1:: 2001::1 2001:db8::1 fc00::1 fd00:ec2::254 fe80::1
    fe80::1%eth0 fec0::1 ff02::1 2130706433 0x7f.1 127.1 nonsense""".split(),  # noqa: SIM905
)
def test_addresses_that_are_not_public(address):
    assert not PUBLIC.allows("example.com", address)


@pytest.mark.parametrize(
    "address", ["1.1.1.1", "172.32.0.1", "2606:4700::1111", "::ffff:1.1.1.1", "64:ff9b::1.1.1.1"]
)
def test_public_addresses(address):
    assert PUBLIC.allows("example.com", address)
    assert not AddressAllowlist(["none"]).allows("example.com", address)


def test_the_operator_names_networks_and_hosts():
    allowlist = AddressAllowlist(["10.1.0.0/16", "fd00::1", "Images.Internal"])
    assert allowlist.allows("any", "10.1.2.3") and allowlist.allows("any", "::ffff:10.1.2.3")
    assert allowlist.allows("any", "fd00::1") and allowlist.allows("images.internal.", "10.2.0.1")
    assert not allowlist.allows("any", "10.2.0.1") and not allowlist.allows("any", "1.1.1.1")
    assert not allowlist.allows("images.internal.example.com", "10.2.0.1")
    assert not AddressAllowlist(["none"]).may_allow("example.com")


@pytest.mark.parametrize("place", ["http://images", "images:80", "*.example.com", "10.0.0.0/33"])
def test_a_place_that_would_match_nothing_is_refused(place):
    with pytest.raises(Fault, match="--allow-images-from cannot be"):
        Settings(allow_images_from=(place,))


def mock_app(requests):
    async def handle(request):
        requests.append(request)
        match request.path:
            case "/image":
                return web.Response(body=b"pixels")
            case "/redirect":
                headers = {"Location": request.query["to"], "Set-Cookie": "a=b"}
                return web.Response(status=302, headers=headers)
            case "/loop":
                return web.Response(status=307, headers={"Location": "loop"})
            case "/gzip":
                return web.Response(body=GZIPPED, headers={"Content-Encoding": "gzip"})
            case "/missing":
                return web.Response(status=404, text="a secret")
        length = {"Content-Length": "1001"} if request.path == "/large" else {}
        response = web.StreamResponse(headers=length)
        await response.prepare(request)
        await response.write(b"x" * (1001 if request.path == "/endless" else 1))
        await asyncio.Event().wait()

    app = web.Application()
    app.router.add_get("/{path:.*}", handle)
    return app


GZIPPED = gzip.compress(bytes(100_000))


@pytest.fixture(scope="module")
def mock_server():
    requests = []
    with serve_app(mock_app(requests)) as (url,):
        yield url, requests


@pytest.fixture
def mock(mock_server, monkeypatch):
    """The mock's URL and requests. Every name resolves to its address, with no DNS query."""

    async def resolve(_, host, port=0, family=socket.AF_INET):
        found = {"family": socket.AF_INET, "proto": 0, "flags": 0}
        return [found | {"hostname": host, "host": "127.0.0.1", "port": port}]

    monkeypatch.setattr(aiohttp.DefaultResolver, "resolve", resolve)
    mock_server[1].clear()
    return mock_server


async def get(url, *places, seconds=60):
    return await fetch(url, AddressAllowlist(places or ["127.0.0.1"]), 1000, seconds)


@pytest.mark.parametrize(
    "host", ["127.0.0.1", "localhost", "cdn.test", "[::ffff:127.0.0.1]", "cdn.test@127.0.0.1"]
)
async def test_the_loopback_is_not_reached_by_any_name(mock, host):
    url, requests = mock
    with pytest.raises(BadImage, match=NOT_ALLOWED):
        await get(url.replace("127.0.0.1", host) + "/image", "public")
    assert requests == []


@pytest.mark.parametrize("host", ["2130706433", "127.1", "0x7f000001", "0177.0.0.1"])
async def test_nor_by_an_old_form_of_its_address(mock, host):
    url, requests = mock
    with pytest.raises(BadImage, match=f"{NOT_ALLOWED}|is not a valid URL"):
        await get(url.replace("127.0.0.1", host) + "/image", "public")
    assert requests == []


async def test_an_allowed_place_is_fetched_with_no_proxy_and_no_cookies(mock, monkeypatch):
    url, requests = mock
    monkeypatch.setenv("http_proxy", url)
    named = url.replace("127.0.0.1", "cdn.test")
    assert await get(f"{named}/redirect?to=/image", "cdn.test") == b"pixels"
    assert await get(f"{url}/image", "127.0.0.0/8") == b"pixels"
    assert [each.raw_path[:6] for each in requests] == ["/redir", "/image", "/image"]
    assert not any("Cookie" in each.headers for each in requests)


async def test_each_redirect_is_checked(mock):
    url, requests = mock
    named = url.replace("127.0.0.1", "cdn.test")
    with pytest.raises(BadImage, match=NOT_ALLOWED):
        await get(f"{named}/redirect?to={url}/image", "public", "cdn.test")
    assert [each.path for each in requests] == ["/redirect"]


async def test_a_redirect_reads_no_file(mock, tmp_path):
    (tmp_path / "secret").write_text("a secret")
    with pytest.raises(BadImage, match="is not a valid URL, or redirects to one that is not"):
        await get(f"{mock[0]}/redirect?to=file://{tmp_path}/secret")


@pytest.mark.parametrize(
    ("path", "problem"),
    [
        ("loop", "redirects more than 5 times"),
        ("missing", "its server answered 404$"),
        ("large", r"at most 1000 bytes \(--max-image-bytes\)"),
        ("endless", "at most 1000 bytes"),
    ],
)
async def test_bad_answers(mock, path, problem):
    with pytest.raises(BadImage, match=problem):
        await get(f"{mock[0]}/{path}")


async def test_a_body_is_not_decompressed(mock):
    assert await get(f"{mock[0]}/gzip") == GZIPPED


async def test_a_server_that_stalls_is_left(mock):
    with pytest.raises(BadImage, match=r"within 0.1 s \(--image-fetch-timeout\)"):
        await get(f"{mock[0]}/stall", seconds=0.1)


@pytest.mark.parametrize(
    "url", ["http://", "http://[", "http://127.0.0.1:99999/", "http://\ud800"], ids=range(4)
)
async def test_malformed_urls(url):
    with pytest.raises(BadImage, match="is not a valid URL"):
        await get(url, "none")


async def test_certificates_are_checked(tmp_path, monkeypatch):
    authority = Authority(tmp_path / "ca.pem")
    with serve_app(mock_app([]), tls=authority.server()) as (url,):
        with pytest.raises(BadImage, match="TLS cannot be trusted"):
            await get(f"{url}/image")
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", authority.bundle)
        assert await get(f"{url}/image") == b"pixels"
