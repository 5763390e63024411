"""`tgi-py shard` joining a server over TCP on the loopback, with fake shards."""

from itertools import islice

import pytest
from grpclib.client import Channel

from tests.support.completions import generate, stream, tokens_of
from tests.support.fake_shard import Fake
from tests.support.server import Command, Server, free_port, wait_for
from tgi_py.errors import Fault
from tgi_py.front.shards.client import ShardClient

FAKE = Fake(step_seconds=0.003)


@pytest.fixture(scope="module")
def env():
    variables = {"MASTER_ADDR": "127.0.0.1", "WORLD_SIZE": 3, "SHARD_SECRET": "open sesame"}
    return variables | {"MASTER_PORT": free_port() - 1}


@pytest.fixture(scope="module")
def group(gpt2, env):
    with (
        Command("shard", "--num-shard", 2, fake=FAKE, env=env | {"RANK": 1}) as other,
        Server(gpt2, "--num-shard", 1, fake=FAKE, env=env) as server,
    ):
        wait_for(server.healthy)
        yield server, other


def test_a_shard_that_dies_on_another_host_is_named_and_replaced(group):
    server, other = group
    expected = generate(server, "a", 300)
    events = stream(server, "a", 300)
    head = list(islice(events, 5))
    other.shards()[1].kill()
    assert tokens_of([*head, *events]) == expected
    wait_for(lambda: "Shard 2 was ended by SIGKILL" in server.log and server.healthy())
    assert "open sesame" not in server.log + other.log


def test_a_host_with_the_wrong_secret_cannot_join(group, env):
    with Command("shard", fake=FAKE, env=env | {"SHARD_SECRET": "open barley"}) as stranger:
        assert stranger.wait() == 1 and "[shard-secret-wrong]" in stranger.log
    assert group[0].healthy()


async def test_a_hosts_port_refuses_calls_without_the_secret(group):
    relay = group[1].shards()[0].parent()
    (port,) = {c.laddr.port for c in relay.net_connections("tcp") if c.status == "LISTEN"}
    client = ShardClient("The host", lambda: Channel("127.0.0.1", port))
    with pytest.raises(Fault, match="shard-secret-wrong"):
        await client.evict_adapter(0)
    client.close()


def test_several_hosts_need_a_secret(gpt2, env):
    with Server(gpt2, "--num-shard", 1, fake=FAKE, env=env | {"SHARD_SECRET": None}) as server:
        assert server.wait() == 1 and "SHARD_SECRET" in server.log


def test_hosts_that_are_stopped_together_finish_their_streams(group):
    server, other = group
    events = stream(server, "b", 200)
    next(events)
    other.process.terminate()
    server.process.terminate()
    assert list(events)[-1]["details"]["generated_tokens"] == 200
    assert (server.wait(), other.wait()) == (0, 0)


def test_a_host_that_outlives_its_server_stops_cleanly(gpt2, env):
    env = env | {"WORLD_SIZE": 2, "MASTER_PORT": free_port() - 1}
    with Command("shard", "--num-shard", 1, fake=FAKE, env=env | {"RANK": 1}) as other:
        with Server(gpt2, "--num-shard", 1, fake=FAKE, env=env) as server:
            wait_for(server.healthy)
            joined = other.log
            server.process.terminate()
            server.wait()
        wait_for(lambda: other.log != joined)
        other.process.terminate()
        assert other.wait() == 0 and "Traceback" not in other.log
