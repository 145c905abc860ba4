"""Which block of the KV pool is used next, and what is announced of it."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from baton_engine.scheduling.block_pool import BlockPool
from baton_shared.prefix import DIGEST_BYTES


def digest(number):
    return number.to_bytes(DIGEST_BYTES, "little")


def split(digests):
    return {digests[at : at + DIGEST_BYTES] for at in range(0, len(digests), DIGEST_BYTES)}


@given(st.lists(st.tuples(st.sampled_from(["take", "share", "release", "forget", "tell"]), st.integers(0, 9))))
def test_no_block_has_two_contents_and_a_mirror_of_the_announcements_stays_true(actions):
    pool, holds, content, mirror = BlockPool(6), [], {}, set()
    for action, number in [*actions, ("tell", 0)]:
        if action == "take" and pool.num_free:
            (block,) = pool.allocate(1)
            assert block not in holds and 0 <= block < 6
            holds.append(block)
            content[block] = number
            pool.publish(block, digest(number))
        elif action == "share":
            found = pool.find([digest(number)])
            assert all(content[block] == number for block in found)
            pool.share(found)
            holds += found
        elif action == "release" and holds:
            pool.release([holds.pop(number % len(holds))])
        elif action == "forget":
            pool.forget([number])
        elif action == "tell":
            stored, evicted = pool.take_changes()
            mirror = mirror - split(evicted) | split(stored)
            assert mirror == split(pool.digests())
        assert pool.num_used == len(Counter(holds))
    pool.release(holds)
    assert sorted(pool.allocate(6)) == list(range(6))


def test_blank_blocks_are_reused_before_untouched_ones_and_cached_ones_go_last():
    pool = BlockPool(4)
    pool.allocate(3)
    pool.publish(0, digest(0))
    pool.publish(1, digest(1))
    pool.release([0, 1, 2])
    assert pool.allocate(4) == [2, 3, 1, 0]
