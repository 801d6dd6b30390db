from collections import Counter

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tutelage.engine.kv_cache import PagePool

PAGES, MOST_IDLE = 6, 2
KEYS = [bytes([number]) for number in range(5)]


class Pool(RuleBasedStateMachine):
    """Sequences hold pages, as the scheduler's do. `written` is what each page of the cache would hold."""

    def __init__(self):
        super().__init__()
        self.pool, self.held, self.written = PagePool(PAGES, MOST_IDLE), [], {}

    def overwrite(self, page):
        assert page not in self.held
        self.held.append(page)
        self.written[page] = None

    @precondition(lambda self: self.pool.available)
    @rule()
    def allocate(self):
        self.overwrite(self.pool.allocate())

    @precondition(lambda self: any(self.written[page] is None for page in self.held))
    @rule(key=st.sampled_from(KEYS))
    def fill(self, key):
        page = next(page for page in self.held if self.written[page] is None)
        self.written[page] = key
        self.pool.publish(page, key)

    @rule(key=st.sampled_from(KEYS))
    def share(self, key):
        if self.pool.has(key):
            self.held.append(self.pool.share(key))
            assert self.written[self.held[-1]] == key

    @precondition(lambda self: self.held and self.pool.available)
    @rule(index=st.integers(0, 20))
    def make_writable(self, index):
        self.overwrite(self.pool.make_writable(self.held.pop(index % len(self.held))))

    @rule(start=st.integers(0, 8), length=st.integers(1, 4))
    def release(self, start, length):
        self.pool.release(self.held[start : start + length])
        del self.held[start : start + length]

    @rule()
    def forget(self):
        self.pool.forget()

    @invariant()
    def no_page_is_lost_and_a_held_one_stays(self):
        holders = Counter(self.held)
        assert self.pool.available == PAGES - len(holders)
        assert [self.pool.is_shared(page) for page in range(PAGES)] == [holders[page] > 1 for page in range(PAGES)]
        assert sum(map(self.pool.has, KEYS)) <= len(holders) + MOST_IDLE


TestPool = Pool.TestCase
