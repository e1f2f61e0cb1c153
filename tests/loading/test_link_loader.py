import pytest
import torch

import featstore as fs
from tests.graphs import (
    CITES,
    WRITES,
    WRITTEN,
    assert_rows,
    assert_same_batches,
    check_sample,
    typed_store,
)
from tests.support import assert_same

BY = ("paper", "written by", "author")


def as_set(pairs):
    return set(map(tuple, pairs.T.tolist()))


def test_pairs_negatives_and_labels(store, device):
    edges = store["ends"][:].T
    options = {"features": "feat", "edge_ids": True, "shuffle": True, "negatives": 3}
    batches = list(fs.LinkLoader(store, edges[:, :500], [2, 1], 64, device=device, **options))
    drawn = []
    for batch in batches:
        pairs, count = batch.node_ids[batch.pairs].cpu(), len(batch.input_ids)
        assert_same(pairs[:, :count], edges[:, batch.input_ids.cpu()])
        assert_same(pairs[0], pairs[0, :count].repeat(4))
        assert_same(batch.labels, (torch.arange(4 * count) < count).float())
        check_sample(batch, edges, list(dict.fromkeys(pairs.flatten().tolist())), [2, 1])
        assert_rows(batch, store)
        drawn.append(pairs[1, count:])
    assert sorted(torch.cat([batch.input_ids for batch in batches]).tolist()) == list(range(500))
    assert (torch.cat(drawn) // 400).bincount().min() > 230  # of 300 expected
    other = fs.LinkLoader(store, edges[:, :500], [2, 1], 64, device="cpu", window=1, **options)
    assert_same_batches(batches, other)


def test_the_users_labels(store, device):
    store["rating"], edges = torch.rand(12_000, 2), store["ends"][:].T
    for negatives, labels in enumerate(["rating", store["rating"][:].numpy()]):
        made = fs.LinkLoader(
            store, edges, [], 5000, negatives=negatives, labels=labels, device=device
        )
        for batch in made:
            own = store["rating"][batch.input_ids.cpu()]
            assert_same(batch.labels, torch.cat([own] + [0 * own] * negatives))


def test_targets_and_their_reverses_are_left_out_and_nothing_else(store, device):
    edges = store["ends"][:].T
    store.graph = fs.Graph.from_edge_index(edges, 2000, undirected=True)
    with_targets, without = (
        fs.LinkLoader(store, edges[:, :200], [-1], 16, exclude_pairs=hides, device=device)
        for hides in (False, True)
    )
    for whole, batch in zip(with_targets, without, strict=True):
        targets = edges[:, batch.input_ids.cpu()]
        hidden = as_set(targets) | as_set(targets.flip(0))
        every, kept = (own.node_ids[own.edge_index].T.tolist() for own in (whole, batch))
        assert hidden <= set(map(tuple, every))
        assert kept == [pair for pair in every if tuple(pair) not in hidden]
        (block,) = batch.blocks
        assert_same(block.indptr.diff(), batch.edge_index[1].bincount(minlength=block.num_dst))


@pytest.mark.parametrize(
    ("reverse", "told"), [(WRITTEN, None), (BY, {WRITES: BY}), (BY, {BY: WRITES})]
)
def test_typed_targets_are_left_out_at_every_hop(device, reverse, told):
    store, edges = typed_store()
    edges[reverse] = edges.pop(WRITTEN)
    store.graph = fs.Graph.from_edge_index(edges)
    given = {WRITES: edges[WRITES][:, :40], CITES: edges[CITES][:, :9]}
    options = {"reverse_types": told, "shuffle": True}
    if told:
        with pytest.raises(ValueError, match="no effect without exclude_pairs"):
            fs.LinkLoader(store, given, [1], 10, **options)
    for batch in fs.LinkLoader(
        store, given, [-1, -1], 10, exclude_pairs=True, device=device, **options
    ):

        def named(kind, local, nodes=batch.node_ids):
            return torch.stack([nodes[kind[0]][local[0]], nodes[kind[2]][local[1]]]).cpu()

        for kind, back in ((WRITES, reverse), (CITES, CITES)):
            targets = given[kind][:, batch.input_ids[kind].cpu()]
            assert_same(named(kind, batch.pairs[kind])[:, batch.labels[kind].cpu() == 1], targets)
            assert not as_set(targets) & as_set(named(kind, batch.edge_index[kind]))
            assert not as_set(targets.flip(0)) & as_set(named(back, batch.edge_index[back]))
        assert batch.edge_index[WRITES].numel() and batch.edge_index[reverse].numel()


def test_a_misspelt_relation_is_noticed():
    with pytest.warns(fs.FeatstoreWarning, match="nothing to leave out"):
        edges = {("author", "wirtes", "paper"): [[0], [1]]}
        fs.LinkLoader(typed_store()[0], edges, [1], 1, exclude_pairs=True)


@pytest.mark.parametrize(
    ("edges", "options", "error", "message"),
    [
        ([[0, 1], [1, 2000]], {}, IndexError, "destination 2000 at position 1"),
        ([[0, 1, 2]], {}, ValueError, r"\(2, E\)"),
        ([[0], [1]], {"negatives": -1}, ValueError, "negatives must be 0 or more"),
        ([[0], [1]], {"labels": [1, 2]}, ValueError, "a row for each of the 1 pairs"),
        ([[0], [1]], {"reverse_types": {WRITES: WRITTEN}}, ValueError, "no edge type of the graph"),
    ],
)
def test_bad_input(store, edges, options, error, message):
    with pytest.raises(error, match=message):
        fs.LinkLoader(store, edges, [1], 1, **options)
