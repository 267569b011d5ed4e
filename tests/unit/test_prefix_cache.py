import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from threaded_engine.core.caching.prefix_cache import PrefixCache, common_length

keys = st.lists(st.integers(0, 2), min_size=1, max_size=8).map(lambda items: np.array(items, np.int64))


@given(st.booleans(), st.lists(st.tuples(keys, keys, st.integers(0, 60)), max_size=40))
def test_a_match_is_the_best_that_the_live_entries_allow(trimmable, steps):
    live = {}
    cache = PrefixCache(trimmable, live.pop)
    for number, (stored, asked, room) in enumerate(steps):
        if not cache.touch(stored):
            live[number] = stored
            cache.insert(stored, number, len(stored))
        cache.shrink(max_bytes=room, max_tokens=50, max_entries=6)
        assert cache.bytes == cache.tokens == sum(map(len, live.values())) <= room
        shared = {name: common_length(entry, asked) for name, entry in live.items()}
        usable = {name: length for name, length in shared.items() if trimmable or length == len(live[name])}
        match = cache.match(asked)
        assert match.length == max(usable.values(), default=0) == usable.get(match.cache, 0)
        assert match.seen == max(shared.values(), default=0)


def test_the_least_recently_used_goes_first():
    released = []
    cache = PrefixCache(True, released.append)
    for number in range(3):
        cache.insert(np.array([number, 9]), number, 1)
    cache.touch(np.array([0]))
    cache.shrink(max_bytes=2, max_tokens=99, max_entries=99)
    assert released == [1]
