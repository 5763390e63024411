"""The way to the Hub's bytes: signed links, rate limits, proxies, CAs and the library fallback."""

import asyncio
import time
from email.utils import formatdate

import huggingface_hub
import psutil
import pytest
from huggingface_hub.utils._http import default_client_factory

from tests.store.starting import (
    REPO,
    REPO_FOLDER,
    WEIGHTS,
    assert_starts,
    prepared,
    refusal,
    settings_for,
    start,
    warnings,
)
from tests.support.hub import fake_hub
from tests.support.proxy import connect_proxy
from tests.support.server import serve, wait_for
from tests.support.tls import Authority
from tgi_py.errors import Fault
from tgi_py.store.location import HubRepo
from tgi_py.store.open_repo import CallerToken, open_repo
from tgi_py.store.sources import hub_errors
from tgi_py.store.sources.hub_errors import HubReply


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(hub_errors, "JITTER_SECONDS", 0.01)


def resolves(hub):
    return sum("/resolve/" in path and path.endswith(WEIGHTS) for _, path in hub.requests)


@pytest.mark.parametrize("no_cache", [False, True])
def test_a_file_is_resolved_once_and_read_in_ranges_from_its_link(hub, large, caplog, no_cache):
    hub.add(REPO, large)
    assert_starts(REPO, large, no_cache=no_cache)
    assert resolves(hub) == 1 + no_cache  # a shard that streams has a link of its own
    assert set(hub.links.values()) == {None}
    assert len(hub.cdn_requests) > 4 and all(hub.cdn_requests)
    assert warnings(caplog) == []


def test_a_link_that_expires_is_resolved_again(hub, large, caplog):
    hub.add(REPO, large)
    hub.link_uses = 2
    assert_starts(REPO, large)
    assert resolves(hub) > 1 and warnings(caplog) == []


def test_the_token_follows_a_renamed_repository(hub, tiny, monkeypatch, caplog):
    hub.add("org/new", tiny, token="hf_right")
    hub.renamed[REPO] = "org/new"
    monkeypatch.setenv("HF_TOKEN", "hf_right")
    assert_starts(REPO, tiny)
    assert warnings(caplog) == []


@pytest.mark.parametrize("bucket", ["api", "resolvers"])
def test_the_rate_limit_is_waited_for(hub, tiny, caplog, bucket):
    hub.add(REPO, tiny)
    hub.rate_limit(bucket, 0.9)
    assert_starts(REPO, tiny)
    assert "rate-limiting this IP address; waiting" in warnings(caplog)[0]
    assert 1 <= hub.refused <= len(list(tiny.iterdir()))  # no file is asked for again too soon


def test_requests_that_are_refused_together_share_one_wait_and_one_warning(caplog):
    limit, reply = hub_errors.RateLimit(None, 960), HubReply(429, {"Retry-After": "900"})
    first, second = limit.hit("hub", reply), limit.hit("hub", reply)
    assert 0 < second <= first and len(warnings(caplog)) == 1


@pytest.mark.parametrize("bucket", ["api", "resolvers"])
def test_a_rate_limit_too_long_to_wait_for_is_named(hub, tiny, bucket):
    hub.add(REPO, tiny)
    hub.rate_limit(bucket, 3600)
    message = refusal(REPO, "hub-rate-limited")
    assert "for another 3" in message and "HF_TOKEN" in message and "network" not in message


@pytest.mark.parametrize("pinned", [False, True])
def test_a_full_cache_does_not_wait_for_the_rate_limit(hub, tiny, caplog, pinned):
    commit = hub.add(REPO, tiny)
    flags = {"revision": commit} if pinned else {}
    start(REPO, **flags)
    hub.rate_limit("api", 30)
    assert_starts(REPO, tiny, **flags)
    (warning,) = warnings(caplog)
    assert "the cached copy is used" in warning


async def test_an_api_caller_does_not_wait_long_for_the_rate_limit(hub, tiny):
    hub.add(REPO, tiny)
    hub.rate_limit("api", 30)
    with pytest.raises(Fault, match="hub-rate-limited"):
        await open_repo(HubRepo(REPO), settings_for(REPO), None, CallerToken(None))


def test_each_way_to_state_a_wait_is_read():
    def wait(**headers):
        return HubReply(429, {k.replace("_", "-"): v for k, v in headers.items()}).retry_after()

    assert wait(RateLimit='"resolvers";r=0;t=20') == 20
    assert wait(RateLimit='"api";r=7;t=99, "resolvers"; r=0; t=20', Retry_After="3") == 20
    assert wait(RateLimit='"api";r=7;t=99', Retry_After="3") == 3
    assert 0 < wait(Retry_After=formatdate(time.time() + 60, usegmt=True)) <= 60
    assert wait(Retry_After="soon") is wait(Retry_After="²") is wait() is None


def test_passing_errors_of_the_hub_are_retried(hub, tiny, monkeypatch):
    monkeypatch.setattr(hub_errors, "UNSTATED_WAIT_SECONDS", 0.01)
    hub.add(REPO, tiny)
    hub.errors = {"api": [(502, {}), (429, {})], "resolvers": [(504, {}), (429, {})]}
    assert_starts(REPO, tiny)
    assert hub.errors == {"api": [], "resolvers": []}


@pytest.mark.parametrize("bucket", ["api", "resolvers"])
@pytest.mark.parametrize(
    ("status", "code", "words"),
    [
        (402, "EgressLimitReached", "You've downloaded 9 TB over the last 30 days"),
        (403, None, "Access to this resource is disabled"),
    ],
)
def test_a_refusal_is_given_in_the_hubs_own_words(hub, tiny, caplog, bucket, status, code, words):
    hub.add(REPO, tiny)
    headers = {"X-Error-Message": f"{words}."} | ({"X-Error-Code": code} if code else {})
    hub.errors[bucket] = [(status, headers)] * 99
    assert f"{status}: {words}" in refusal(REPO, "hub-refused")
    assert warnings(caplog) == []  # huggingface_hub would fare no better


class TestOverTls:
    @pytest.fixture(autouse=True)
    def new_library_client(self):
        """huggingface_hub's client is global, and reads the proxy and the CAs once."""
        huggingface_hub.set_client_factory(default_client_factory)
        yield
        huggingface_hub.set_client_factory(default_client_factory)

    @pytest.fixture
    def authority(self, tmp_path):
        return Authority(tmp_path / "ca.pem")

    @pytest.fixture
    def hub(self, authority, tiny, monkeypatch):
        with fake_hub(authority.server()) as hub:
            monkeypatch.setenv("HF_ENDPOINT", hub.url)
            hub.add(REPO, tiny)
            yield hub

    @pytest.mark.parametrize(
        ("bundle", "proxy", "scheme"),
        [
            ("REQUESTS_CA_BUNDLE", "HTTPS_PROXY", ""),
            ("CURL_CA_BUNDLE", "https_proxy", "http://"),
            ("SSL_CERT_FILE", "ALL_PROXY", ""),
        ],
    )
    def test_a_proxy_and_a_private_ca(
        self, hub, authority, tiny, monkeypatch, caplog, bundle, proxy, scheme
    ):
        monkeypatch.setenv(bundle, authority.bundle)
        with connect_proxy(hub.url, hub.cdn) as running:
            monkeypatch.setenv(proxy, scheme + running.address)
            assert_starts(REPO, tiny)
        assert set(running.tunnels) == running.allowed and warnings(caplog) == []

    def test_no_proxy_is_obeyed(self, hub, authority, tiny, monkeypatch):
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", authority.bundle)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        with connect_proxy() as refusing:
            monkeypatch.setenv("HTTPS_PROXY", refusing.address)
            assert_starts(REPO, tiny, no_cache=True)

    def test_an_unknown_ca_is_named(self, hub):
        assert "set REQUESTS_CA_BUNDLE" in refusal(REPO, "hub-certificate")

    def test_a_cdn_under_another_name_is_refused(self, hub, authority, monkeypatch):
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", authority.bundle)
        with fake_hub(authority.server("other.example")) as other:
            hub.cdn = other.cdn
            assert "mismatch" in refusal(REPO, "hub-certificate")

    @pytest.mark.slow
    def test_the_fallback_goes_the_same_way(self, hub, authority, tiny, monkeypatch):
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", authority.bundle)
        hub.lacks = {"cdn-ranges"}
        with connect_proxy(hub.url, hub.cdn) as running:
            monkeypatch.setenv("HTTPS_PROXY", running.address)
            assert_starts(REPO, tiny)


class TestFallback:
    def test_a_cdn_that_refuses_ranges(self, hub, tiny, cache, monkeypatch, caplog):
        hub.add(REPO, tiny, token="hf_right")
        monkeypatch.setenv("HF_TOKEN", "hf_right")
        hub.lacks = {"cdn-ranges"}
        assert "403" in refusal(REPO, "read-failed", no_cache=True)
        assert not cache.exists()
        assert_starts(REPO, tiny)
        (warning,) = warnings(caplog)
        assert "huggingface_hub fetches that file whole" in warning
        assert not list(cache.rglob("*.incomplete"))
        assert "download" not in assert_starts(REPO, tiny).fetch.seconds
        assert hub.cdn_requests == [None]

    @pytest.mark.slow
    def test_what_the_library_fetched_is_verified(self, hub, tiny, cache):
        hub.add(REPO, tiny)
        hub.lacks = {"cdn-ranges"}
        hub.served[WEIGHTS] = (tiny / WEIGHTS).read_bytes()[:-4] + b"oops"
        assert "its copy fails the hash" in refusal(REPO, "read-failed")
        assert list((cache / REPO_FOLDER / "blobs").iterdir()) == []

    @pytest.mark.slow
    def test_a_server_that_had_loaded_some_parts_answers_the_same(self, hub, large, monkeypatch):
        def answer(model):
            with serve(model) as server:
                body = {"inputs": "Hello", "parameters": {"max_new_tokens": 4, "details": True}}
                return server.post("/generate", body).json["details"]["tokens"], server.log

        hub.add(REPO, large)
        hub.ranges_end = 20 << 20
        tokens, log = answer(REPO)
        assert "huggingface_hub fetches that file whole" in log
        assert tokens == answer(large)[0]

    @pytest.mark.slow
    async def test_a_cancelled_start_ends_the_child(self, hub, tiny, cache):
        def children():
            running = psutil.Process().children()
            return [child for child in running if "hub_library" in " ".join(child.cmdline())]

        async def prepare():
            async with prepared(REPO):
                pass

        hub.add(REPO, tiny)
        hub.lacks = {"cdn-ranges"}
        task = asyncio.create_task(prepare())
        (child,) = await asyncio.to_thread(wait_for, children)
        task.cancel()
        await asyncio.wait([task])
        assert not child.is_running() and not list(cache.rglob("*.incomplete"))
