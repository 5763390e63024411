"""The order in which a pool evicts."""

from tgi_py.front.scheduler.cache.block_pool import BlockPool


def cache(pool, key, expendable=False):
    block = pool.allocate()
    pool.publish(block, bytes([key]))
    pool.release([block], expendable)
    return block


def cached(pool):
    return [key for key in range(50) if pool.find(bytes([key])) is not None]


def test_a_capped_pool_keeps_and_touches_a_bounded_number_of_blocks():
    pool = BlockPool(num_blocks=100, max_cached_blocks=3, max_expendable=1)
    assert max(cache(pool, key, expendable=key % 2) for key in range(50)) == 4
    assert cached(pool) == [44, 46, 48, 49]


def test_expendable_blocks_go_before_older_ones():
    pool = BlockPool(num_blocks=3)
    for key in range(5):
        cache(pool, key, expendable=key > 0)
    assert cached(pool) == [0, 3, 4]


def test_a_block_that_is_computed_again_counts_as_recently_used():
    pool = BlockPool(num_blocks=3)
    for key in (0, 1, 0, 2, 3):
        cache(pool, key)
    assert cached(pool) == [0, 2, 3]
