"""Which block of the KV pool is used next, and what is announced of it."""

from hypothesis import given
from hypothesis import strategies as st

from baton_engine.scheduling.block_pool import BlockPool, PrefixDigests
from baton_shared.prefix import DIGEST_BYTES


def digest(number):
    return number.to_bytes(DIGEST_BYTES, "little")


def split(digests):
    return {digests[at : at + DIGEST_BYTES] for at in range(0, len(digests), DIGEST_BYTES)}


ACTIONS = st.sampled_from(["take", "share", "free", "evict", "tell"])


@given(st.lists(st.tuples(ACTIONS, st.integers(0, 5), st.integers(0, 1))))
def test_no_block_has_two_contents_and_the_apis_hear_of_the_digests_that_every_group_holds(actions):
    pool, holds, content, mirror = BlockPool(6, PrefixDigests(num_groups=2)), [], {}, set()
    for action, number, group in [*actions, ("tell", 0, 0)]:
        if action == "take" and pool.num_free:
            (block,) = pool.allocate(1)
            assert block not in holds and 0 <= block < 6
            holds.append(block)
            content[block] = group, number % 3
            pool.cache(block, digest(number % 3), group)
        elif action == "share" and (block := pool.cached[group].get(digest(number))) is not None:
            assert content[block] == (group, number)
            pool.share([block])
            holds.append(block)
        elif action == "free" and holds:
            pool.free([holds.pop(number % len(holds))])
        elif action == "evict":
            pool.evict([number])
        elif action == "tell":
            stored, evicted = pool.digests.take_changes()
            mirror = mirror - split(evicted) | split(stored)
            assert mirror == split(pool.digests.joined()) == pool.cached[0].keys() & pool.cached[1].keys()
        assert pool.num_used == len(set(holds))
    pool.free(holds)
    assert sorted(pool.allocate(6)) == list(range(6))


def test_empty_blocks_are_reused_before_untouched_ones_and_cached_ones_go_last():
    pool = BlockPool(4)
    pool.allocate(3)
    pool.cache(0, digest(0))
    pool.cache(1, digest(1))
    pool.free([0, 1, 2])
    assert pool.allocate(4) == [2, 3, 1, 0]
