"""Seeds across ranks and epochs, and resuming."""

import itertools
import json

import pytest
import torch

import featstore as fs
from tests.graphs import assert_same_batches


@pytest.fixture
def device():
    return torch.device("cpu")


def seeds_of(batches):
    return [batch.node_ids[: batch.num_seeds].tolist() for batch in batches]


def joined(lists):
    return list(itertools.chain.from_iterable(lists))


def ranks(loader, count=4, **options):
    return [loader(rank=rank, world_size=count, **options) for rank in range(count)]


def test_seeds_sorted_by_class_are_shuffled_as_a_whole(loader):
    loaders = ranks(loader, seeds=range(2000), shard="exact")
    epochs = [[list(own) for own in loaders] for _ in range(2)]
    for epoch in epochs:
        assert sorted(joined(joined(map(seeds_of, epoch)))) == list(range(2000))
        for batches in epoch:
            assert torch.cat([batch.labels for batch in batches]).bincount().min() > 40
    first, second = (set(joined(seeds_of(epoch[0]))) for epoch in epochs)
    assert len(first & second) < 200


@pytest.mark.parametrize("count", [1003, 1001, 3, 0])
@pytest.mark.parametrize("shard", ["equal", "exact", False])
def test_shards(loader, shard, count):
    loaders = ranks(loader, seeds=range(count), batch_size=50, shard=shard)
    found = [seeds_of(own) for own in loaders]
    assert list(map(len, found)) == list(map(len, loaders))
    every = sorted(joined(joined(found)))
    if shard == "equal":
        assert len({tuple(map(len, own)) for own in found}) == 1
        assert set(every) == set(range(count)) and len(every) < count + 4
    else:
        assert every == sorted([*range(count)] * (1 if shard else 4))


def test_drop_last(loader):
    for own in ranks(loader, seeds=range(1003), batch_size=50, shard="equal", drop_last=True):
        assert [batch.num_seeds for batch in own] == [50] * len(own) == [50] * 5


def test_no_step_repeats_across_epochs_or_ranks(loader):
    loaders = ranks(loader, seeds=[0] * 9, fanouts=[20], batch_size=1, shard="exact", edge_ids=True)
    draws = [tuple(b.edge_ids.tolist()) for own in loaders for _ in range(3) for b in own]
    assert len(set(draws)) == len(draws) == 27


def test_epochs_follow_one_another(loader):
    running, chosen = loader(), loader()
    epochs = [list(running) for _ in range(3)]
    assert seeds_of(epochs[0]) != seeds_of(epochs[1]) != seeds_of(loader(seed=1))
    for number in (2, 0, 0, 1):
        chosen.set_epoch(number)
        assert_same_batches(chosen, epochs[number])
    next(iter(abandoned := loader()))
    assert_same_batches(abandoned, epochs[1])
    assert joined(seeds_of(loader(shuffle=False))) == list(range(1000))


@pytest.mark.parametrize("taken", [0, 1, 7, 16])
def test_resuming_gives_the_batches_that_were_to_come(loader, taken):
    whole, broken, resumed = (loader(rank=1, world_size=2, shard="equal") for _ in range(3))
    expected = [batch for _ in range(3) for batch in whole]
    found = [*broken, *itertools.islice(broken, taken)]
    resumed.load_state_dict(json.loads(json.dumps(broken.state_dict())))
    assert resumed.state_dict() == broken.state_dict()
    resumed.set_epoch(1)  # as a training loop does
    assert_same_batches([*found, *resumed, *resumed], expected)


def test_resuming_with_other_settings(loader):
    first, other = loader(), loader(batch_size=10)
    next(iter(first))
    with pytest.raises(ValueError, match="batch_size was 32 and is 10; call set_epoch.0"):
        other.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="not what a loader's state_dict"):
        other.load_state_dict({"epoch": 1})
    list(first)
    other.load_state_dict(first.state_dict())  # between epochs anything may change
    assert other.state_dict()["epoch"] == 2


def sharded(worker, store):
    with pytest.raises(ValueError, match='2 ranks, so the loader needs `shard`: shard="equal"'):
        iter(fs.NeighborLoader(store, range(11), [2], 2))
    return joined(
        seeds_of(fs.NeighborLoader(store, range(11), [2], 2, shuffle=True, shard="exact"))
    )


def test_ranks_come_from_the_process_group(store, loader):
    expected = ranks(loader, 2, seeds=range(11), batch_size=2, shard="exact")
    assert fs.launch(sharded, store, workers=2) == [joined(seeds_of(own)) for own in expected]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard": True}, "shard cannot be True"),
        ({"shard": "exact", "drop_last": True}, "cannot go with drop_last"),
        ({"rank": 0, "world_size": 2}, "needs `shard`"),
        ({"rank": 2, "world_size": 2, "shard": "equal"}, "rank must be below"),
        ({"world_size": 2, "shard": "equal"}, "needs rank too"),
        ({"batch_size": 0}, "batch_size must be 1 or more"),
    ],
)
def test_bad_settings(loader, options, message):
    with pytest.raises(ValueError, match=message):
        iter(loader(**options))
