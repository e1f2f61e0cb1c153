import pytest

from featstore.runtime import trials
from featstore.runtime.trials import PERIOD, ROUNDS, Trials


class Host:
    """A clock that only the ways and earlier work advance."""

    def __init__(self):
        self.now, self.queued, self.trials = 0.0, 0.0, Trials()

    def drain(self):
        self.now, self.queued = self.now + self.queued, 0.0

    def call(self, costs, items=100, job="job"):
        with self.trials.choose(job, tuple(costs), items, self.drain) as way:
            self.drain()
            self.now += costs[way] * items
        return way

    def settle(self, costs, **options):
        for _ in range(ROUNDS * len(costs)):
            self.call(costs, **options)
        return self.call(costs, **options)


@pytest.fixture
def host(monkeypatch):
    made = Host()
    monkeypatch.setattr(trials, "perf_counter", lambda: made.now)
    return made


def test_ways_take_turns_and_then_the_fastest_stays(host):
    taken = "".join(host.call({"a": 3, "b": 1, "c": 2}) for _ in range(3 * ROUNDS + 4))
    assert taken == "abc" + "bca" + "cab" + "bbbb"


def test_a_cheap_and_a_dear_call_that_alternate_meet_every_way(host):
    for _ in range(ROUNDS):
        host.call({"a": 5, "b": 4})
        host.call({"a": 50, "b": 40})
    assert host.call({"a": 5, "b": 4}) == "b"


def test_a_way_that_is_level_does_not_displace_an_earlier_one(host):
    assert host.settle({"a": 1, "b": 0.995}) == "a"
    assert host.settle({"a": 1, "b": 0.98}, job="other") == "b"


def test_a_slow_start_earlier_work_and_a_larger_batch_do_not_count_against_a_way(host):
    for turn, way in enumerate("ab" + "ba" + "ab"):
        host.queued = 1e6 * (way == "b")
        costs = {"a": 2, "b": 50 if turn == 1 else 1.5}
        assert host.call(costs, items=127 if way == "b" else 65) == way
    assert host.call({"a": 2, "b": 1}) == "b"


def test_each_job_and_size_has_its_own_choice(host):
    assert host.settle({"a": 2, "b": 1}) == "b"
    assert host.settle({"a": 1, "b": 2}, items=1000) == "a"
    assert host.settle({"a": 1, "b": 2}, job="other") == "a"
    assert host.call({"a": 2, "b": 1}, items=120) == "b"


def test_the_choice_follows_a_host_that_changes(host):
    for _ in range(PERIOD):
        way = host.call({"a": 2, "b": 1})
    assert (way, host.settle({"a": 3, "b": 4})) == ("b", "a")


def test_a_call_that_fails_early_does_not_win(host):
    costs = {"a": 1, "b": 2}
    host.call(costs)
    with pytest.raises(IndexError), host.trials.choose("job", ("a", "b"), 100, host.drain) as way:
        raise IndexError
    assert (way, host.settle(costs)) == ("b", "a")
