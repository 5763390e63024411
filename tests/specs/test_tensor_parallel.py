import pytest

from tgi_py.errors import Fault
from tgi_py.specs.tensor_parallel import TensorParallelSplit


def heads_of(heads, kv_heads, shards, group=1):
    splits = (TensorParallelSplit(rank, shards, group) for rank in range(shards))
    return [split.heads(heads, kv_heads, head_size=64) for split in splits]


@pytest.mark.parametrize("group", [1, 128])
@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (12, 12), (71, 1), (64, 8), (14, 2)])
def test_every_query_head_is_on_one_shard_with_its_kv_head(heads, kv_heads, group):
    for shards in range(1, heads + 1):
        shares = heads_of(heads, kv_heads, shards, group)
        assert [head for queries, _ in shares for head in queries] == list(range(heads))
        for queries, kv in shares:
            assert queries and len(queries) % len(kv) == 0
            read = [kv[i // (len(queries) // len(kv))] for i in range(len(queries))]
            assert read == [head // (heads // kv_heads) for head in queries]


def test_kv_heads_are_replicated_only_when_too_few():
    assert heads_of(9, 3, 2) == [(range(3), range(1)), (range(3, 9), range(1, 3))]
    assert heads_of(71, 1, 2) == [(range(35), range(1)), (range(35, 71), range(1))]


def test_cuts_fall_on_quantisation_groups():
    assert [queries.start for queries, _ in heads_of(12, 12, 4, 128)] == [0, 2, 6, 8]
    slices = [TensorParallelSplit(rank, 4, 128).inner(11008) for rank in range(4)]
    assert [len(part) / 128 for part in slices] == [21, 22, 21, 22]
    assert [column for part in slices for column in part] == list(range(11008))


@pytest.mark.parametrize("size", [9, 320, 32_001, 50_257, 128_256])
def test_every_token_is_on_one_shard_and_the_shares_are_even(size):
    for shards in (2, 3, 8):
        shares = TensorParallelSplit(0, shards, 1).vocabulary(size)
        assert [token for share in shares for token in share] == list(range(size))
        assert 0 < min(map(len, shares)) > max(map(len, shares)) - 32


def test_too_many_shards_are_refused_with_the_limit():
    with pytest.raises(Fault, match="--num-shard 9 or less"):
        heads_of(9, 3, 10)
