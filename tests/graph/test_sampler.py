import collections
import hashlib
import itertools
import math
import multiprocessing
import os
import pickle

import numpy as np
import pytest
import torch

import featstore as fs
from featstore.graph import arrays, visits
from featstore.graph.expansion import Jobs
from featstore.graph.graph import topology_of
from featstore.graph.ragged import Ragged
from featstore.graph.sampler import window_sampler_of
from featstore.kernels import passes
from featstore.memory.region import Region
from featstore.runtime import placement
from tests.graphs import (
    ABOUT,
    CITES,
    COUNTS,
    WRITES,
    WRITTEN,
    assert_fits,
    assert_same_batches,
    check_sample,
    random_edges,
    typed_edges,
)
from tests.support import run_script

EDGES = random_edges(400, 400, 3000)


@pytest.fixture(scope="module")
def graph():
    return fs.Graph.from_edge_index(EDGES, 410)


def sample_window(sampler, seeds, device, max_bytes=None, node_type=None):
    """A batch for each array of seeds, with its position as its step."""
    jobs = Jobs(range(len(seeds)), {node_type: Ragged.of(seeds)})
    return window_sampler_of(sampler).sample(jobs, 0, device, max_bytes=max_bytes)


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("fanouts", [[3], [4, 3, 2], [-1, -1], [2, 0, 2], [40, 1], []])
@pytest.mark.parametrize("seeds", [[5, 0, 399, 409, 17], [7, 7, 3, 7], [405], []])
def test_batches_follow_the_edge_list(device, graph, seeds, fanouts, replace):
    sampler = fs.NeighborSampler(graph, fanouts, replace=replace, edge_ids=True)
    batch = sampler.sample(torch.tensor(seeds, dtype=torch.int64, device=device), 3)
    assert batch.node_ids.device == batch.edge_index.device == batch.input_ids.device == device
    assert len(batch.blocks) == len(fanouts)
    check_sample(batch, EDGES, seeds, fanouts, replace)


@pytest.mark.parametrize(
    "fanouts", [[3, 2, 2], {CITES: [2, 0], WRITES: [-1, 1], WRITTEN: [5, 3], ABOUT: [0, 0]}]
)
@pytest.mark.parametrize("seeds", [{"paper": [0, 9, 250]}, {"topic": [1], "author": [3, 3]}])
def test_typed_batches(device, fanouts, seeds):
    edges = typed_edges()
    sampler = fs.NeighborSampler(fs.Graph.from_edge_index(edges, COUNTS), fanouts, edge_ids=True)
    batch = sampler.sample({kind: torch.tensor(ids).to(device) for kind, ids in seeds.items()}, 0)
    check_sample(batch, edges, seeds, fanouts)
    backwards = fs.Graph.from_edge_index(dict(reversed(edges.items())), COUNTS)
    assert_same_batches(
        [batch], [fs.NeighborSampler(backwards, fanouts, edge_ids=True).sample(seeds, 0)]
    )


def test_types_out_of_reach_are_empty_and_no_fields(device):
    far, near = ("venue", "in", "city"), ("venue", "hosts", "paper")
    edges = typed_edges() | {far: random_edges(5, 5, 9), near: random_edges(5, 300, 9)}
    fanouts = dict.fromkeys(edges, (2, 2)) | {near: [0, 0], WRITES: [0, 3]}
    sampler = fs.NeighborSampler(fs.Graph.from_edge_index(edges, COUNTS), fanouts, edge_ids=True)
    lists = [np.arange(4), np.arange(9)]
    packed = sample_window(sampler, lists, device, node_type="paper")
    assert {field.key for field in packed.fields} == {"paper", "author", CITES, WRITES}
    for ids, batch in zip(lists, packed.unpack(), strict=True):
        assert list(batch.edge_index) == list(batch.blocks[0].indptr) == sorted(edges)
        assert batch.node_ids["city"].device == batch.blocks[0].indptr[near].device == device
        check_sample(batch, edges, {"paper": ids}, fanouts)
    check_sample(sampler.sample({}, 0), edges, {}, fanouts)


def test_a_window_is_cut_to_its_memory(device, graph):
    sampler = fs.NeighborSampler(graph, [-1, -1])
    lists = [np.arange(step, step + 9) for step in range(16)]
    whole = sample_window(fs.NeighborSampler(graph, [-1, -1]), lists, device)
    cut = sample_window(sampler, lists, device, whole.scratch_bytes // 3)
    assert 1 < len(cut) < 8 and cut.scratch_bytes <= whole.scratch_bytes // 3
    assert_same_batches(cut.unpack(), whole.unpack()[: len(cut)])
    assert len(sample_window(sampler, lists, device, 0)) == 1


def test_wide_ids_give_the_same_batches(device, graph, monkeypatch):
    seeds = torch.arange(30, device=device)
    narrow = fs.NeighborSampler(graph, [3, 3], edge_ids=True).sample(seeds, 0)
    monkeypatch.setattr(passes, "id_type", lambda limit: torch.int64)
    wide = fs.NeighborSampler(fs.Graph.from_edge_index(EDGES, 410), [3, 3], edge_ids=True)
    assert_same_batches([wide.sample(seeds, 0)], [narrow])


def test_a_draw_depends_on_seed_step_and_node_alone(graph):
    def drawn(seeds, step=0, seed=0):
        batch = fs.NeighborSampler(graph, [5], seed, edge_ids=True).sample(seeds, step)
        return batch.edge_ids[batch.edge_index[1] == len(seeds) - 1].tolist()

    assert drawn([0]) == drawn([8, 1, 0]) == drawn([0, 0])
    assert len({tuple(drawn([0], step, seed)) for step in (0, 1) for seed in (0, 1)}) == 4


def test_draws_stay_as_they_are():
    """Users resume runs, and compare them, across releases."""
    edges = torch.stack([torch.arange(5000) * 7919 % 311, torch.arange(5000) % 97])
    sampler = fs.NeighborSampler(fs.Graph.from_edge_index(edges), [4, 3], seed=5)
    nodes = sampler.sample([1, 2, 3], 11).node_ids.numpy()
    assert hashlib.sha256(nodes.tobytes()).hexdigest()[:12] == "02f7b31f9d36"


@pytest.mark.parametrize("options", [{}, {"replace": True}, {"weights": True}])
@pytest.mark.parametrize("budget", [0, "auto"])
def test_threads_devices_and_windows_agree(device, monkeypatch, options, budget):
    edges = random_edges(60_000, 60_000, 900_000)
    options = {name: edges[0] % 5 if name == "weights" else True for name in options}
    graph, seeds = fs.Graph.from_edge_index(edges), torch.arange(0, 60_000, 7)
    alone = fs.NeighborSampler(graph, [50, 5], edge_ids=True, cpu_threads=1, **options)
    expected = [alone.sample(seeds[: 8000 >> step % 14], step) for step in range(40)]
    monkeypatch.setattr(placement, "core_share", lambda: 7)
    sampler = fs.NeighborSampler(graph, [50, 5], edge_ids=True, gpu_memory=budget, **options)
    assert_same_batches([sampler.sample(seeds[:8000].to(device), 0)], expected[:1])
    held = arrays.held(topology_of(graph).csc[None].indices, device)
    assert (held is not None) == (device.type == "cuda" and budget == "auto")
    lists = [seeds[: 8000 >> step % 14].numpy() for step in range(40)]
    window = sample_window(sampler, lists, device).unpack()
    for batch, other in zip(window, expected, strict=True):
        batch.input_ids = other.input_ids
    assert_same_batches(window, expected)


def draws(device, degree, fanout, count, **options):
    """The edges that one node gets in `count` steps."""
    graph = fs.Graph.from_csc(np.r_[0, degree], np.zeros(degree, np.int32))
    sampler = fs.NeighborSampler(graph, [fanout], edge_ids=True, **options)
    lists = [np.zeros(1, int)] * count
    batches = sample_window(sampler, lists, device).unpack()
    return torch.stack([batch.edge_ids for batch in batches]).cpu().numpy()


def test_the_chi_square_test_sees_a_bias():
    with pytest.raises(AssertionError):
        assert_fits([1150, 1000, 850], [1000] * 3)


@pytest.mark.parametrize(("degree", "fanout"), [(100, 10), (100, 70), (2000, 70), (1_000_000, 15)])
@pytest.mark.parametrize("replace", [False, True])
def test_edges_are_drawn_uniformly(device, degree, fanout, replace):
    drawn = draws(device, degree, fanout, 3000, replace=replace)
    assert drawn.shape == (3000, fanout) and drawn.min() >= 0 and drawn.max() < degree
    assert replace or (np.diff(np.sort(drawn), axis=1) > 0).all()
    for bins in (drawn * 100 // degree, drawn % 100):
        assert_fits(np.bincount(bins.ravel(), minlength=100), [drawn.size / 100] * 100)


def test_all_of_a_million_neighbours(device):
    assert (draws(device, 1_000_000, -1, 1)[0] == np.arange(1_000_000)).all()


@pytest.mark.parametrize("weights", [None, [1, 0, 5, 2, 0.5, 3]])
def test_every_subset_has_its_chance(device, weights):
    drawn = draws(device, 6, 3, 6000, weights=weights)
    weights, chances = weights or [1] * 6, collections.Counter()
    for order in itertools.permutations(np.flatnonzero(weights), 3):
        left = sum(weights) - np.cumsum([0] + [weights[edge] for edge in order[:2]])
        chances[tuple(sorted(order))] += math.prod(weights[edge] for edge in order) / left.prod()
    counts = collections.Counter(map(tuple, np.sort(drawn).tolist()))
    assert counts.keys() <= chances.keys()
    assert_fits([counts[subset] for subset in chances], [6000 * p for p in chances.values()])


def test_nodes_of_one_batch_draw_independently():
    graph = fs.Graph.from_csc(np.arange(0, 50_001, 10), np.zeros(50_000, np.int32))
    drawn = fs.NeighborSampler(graph, [1], edge_ids=True).sample(range(5000), 0).edge_ids % 10
    assert_fits(np.bincount(10 * drawn[::2] + drawn[1::2], minlength=100), [25] * 100)


def test_weights_with_replacement_and_at_extremes(device):
    drawn = draws(device, 4, 8, 1000, weights=[1, 0, 3, 4], replace=True)
    counts = np.bincount(drawn.ravel())
    assert counts[1] == 0
    assert_fits(counts[[0, 2, 3]], [1000, 3000, 4000])
    extreme = np.array([0, 1e300, 1e-300, 0, 1e300])
    for fanout, expected in ((2, [1, 4]), (3, [1, 2, 4]), (4, [1, 2, 4]), (-1, [1, 2, 4])):
        assert (draws(device, 5, fanout, 20, weights=extreme) == expected).all()
    assert draws(device, 3, 2, 2, weights=[0, 0, 0], replace=True).size == 0


@pytest.mark.parametrize(
    ("degree", "fanout", "weighted", "digest"),
    [
        (100_000, 700, False, "7850162db545"),
        (100_000, 700, True, "b6c02b5633ad"),
        (150, 100, True, "cec19663e7c2"),
    ],
)
def test_large_fanouts_keep_their_draws(device, degree, fanout, weighted, digest):
    weights = 1 / (1 + np.arange(degree) % 997) ** 2 * (np.arange(degree) % 7 > 0)
    drawn = draws(device, degree, fanout, 5, weights=weights if weighted else None)
    assert hashlib.sha256(drawn.tobytes()).hexdigest()[:12] == digest


def test_a_weighted_fanout_of_two_million_ends(tmp_path):
    """It takes seconds, and would take most of an hour if its cost were quadratic.

    It has a process of its own, as pytest's timeout cannot end a native call.
    """
    code = """
        edges = torch.arange(3_000_000)
        graph = fs.Graph.from_csc([0, len(edges)], torch.zeros_like(edges))
        sampler = fs.NeighborSampler(graph, [2_000_000], edge_ids=True, weights=edges % 9 + 1.0)
        assert len(sampler.sample([0], 0).edge_ids.unique()) == 2_000_000
    """
    run_script(tmp_path, code)


def test_weights_go_by_edge_id():
    graph = fs.Graph.from_edge_index([[3, 1, 2], [1, 0, 0]], undirected=True)
    sampler = fs.NeighborSampler(graph, [1], weights=[1.0, 0.0, 1.0])
    assert sampler.sample([0, 1], 0).node_ids.tolist() == [0, 1, 2, 3]
    graph = fs.Graph.from_edge_index({WRITES: [[0, 0], [0, 1]]}, undirected=True)
    sampler = fs.NeighborSampler(graph, [-1], weights={WRITES: [0, 1]})
    assert sampler.sample({"author": [0]}, 0).node_ids["paper"].tolist() == [1]


def test_chances_match_the_counts_of_sampling(device):
    nodes, edges = 3000, random_edges(3000, 3000, 40_000)
    sampler = fs.NeighborSampler(
        fs.Graph.from_edge_index(edges, nodes), [3, 3], weights=edges[0] % 3
    )
    random, counts = np.random.default_rng(0), torch.zeros(nodes)
    for step in range(600):
        counts[sampler.sample(2000 + random.choice(1000, 20, replace=False), step).node_ids] += 1
    seeded = (torch.arange(nodes) >= 2000) * 0.02
    chances = visits.chances(sampler, {None: seeded}, device)[None].cpu()
    assert np.corrcoef(chances, counts)[0, 1] > 0.97
    assert chances.sum().item() == pytest.approx(counts.sum().item() / 600, rel=0.1)


class Samples(torch.utils.data.Dataset):
    def __init__(self, sampler):
        self.sampler = sampler

    def __len__(self):
        return 4

    def __getitem__(self, step):
        memory = os.fstat(topology_of(self.sampler._graph).csc[None].indices.open().fd).st_ino
        return self.sampler.sample(torch.arange(400), step), memory


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_dataloader_workers_read_the_one_copy(graph, method):
    samples = Samples(fs.NeighborSampler(graph, [30, 5], weights=EDGES[0] + 1))
    expected = [samples[step] for step in range(4)]
    context = multiprocessing.get_context(method)
    found = list(
        torch.utils.data.DataLoader(samples, None, num_workers=2, multiprocessing_context=context)
    )
    assert {memory for _, memory in found} == {expected[0][1]}
    assert_same_batches([batch for batch, _ in found], [batch for batch, _ in expected])


def test_launched_workers_and_pickles(graph):
    sampler = fs.NeighborSampler(graph, [3, 3], weights=EDGES[0] + 1)
    found = fs.launch(
        lambda w, s: s.sample(torch.arange(9).to(w.device), w.rank), sampler, workers=2
    )
    stored = pickle.loads(pickle.dumps(sampler))
    assert_same_batches(found, [stored.sample(range(9), rank) for rank in range(2)])


@pytest.mark.gpu
def test_a_graph_that_cannot_be_pinned_is_sampled_by_threads(graph, monkeypatch):
    monkeypatch.setattr(Region, "pin", lambda *_: "no locked memory")
    sampler, seeds = fs.NeighborSampler(graph, [3, 3], gpu_memory=0), torch.arange(9).cuda()
    with pytest.warns(fs.FeatstoreWarning, match="CPU threads will sample.*no locked memory"):
        assert sampler.sample(seeds, 0).node_ids.is_cuda
    assert_same_batches([sampler.sample(seeds, 0)], [sampler.sample(seeds.cpu(), 0)])


def test_a_mask_and_a_view_are_seeds(graph):
    sampler, ids = fs.NeighborSampler(graph, [3]), torch.tensor([2, 5, 40])
    mask = torch.zeros(410, dtype=torch.bool).index_fill(0, ids, True)
    given = [mask, mask.numpy(), fs.UnifiedTensor(mask), fs.UnifiedTensor(ids), ids.int()]
    assert_same_batches([sampler.sample(s, 0) for s in given], [sampler.sample(ids, 0)] * 5)


@pytest.mark.parametrize(
    ("options", "seeds", "error", "message"),
    [
        ({}, [1, 410], IndexError, "seed 410 at position 1 is out of range for the 410 nodes"),
        ({}, [-1], IndexError, "seed -1 at position 0"),
        ({}, [1.0], TypeError, "integers"),
        ({}, [[1]], ValueError, "one-dimensional"),
        ({}, [True], IndexError, "mask of 1 elements"),
        ({}, {"paper": [1]}, TypeError, "has no types"),
        ({"fanouts": 5}, [], TypeError, "a number for each hop"),
        ({"fanouts": [-2]}, [], ValueError, "-1 or more"),
        ({"fanouts": [2.5]}, [], TypeError, "integer"),
        ({"fanouts": [2**31], "replace": True}, [0], ValueError, "fewer seeds or lower"),
        ({"seed": -1}, [], ValueError, "seed must be 0 or more"),
        ({"weights": [1.0]}, [], ValueError, "each of the 3,000 edges"),
        ({"weights": np.r_[1, np.nan, np.ones(2998)]}, [], ValueError, "edge 1 has nan"),
        ({"weights": -np.ones(3000)}, [], ValueError, "edge 0 has -1"),
    ],
)
def test_bad_input(graph, options, seeds, error, message):
    with pytest.raises(error, match=message):
        fs.NeighborSampler(graph, **{"fanouts": [2]} | options).sample(seeds, 0)


@pytest.mark.parametrize(
    ("fanouts", "seeds", "message"),
    [
        ({CITES: [1]}, {}, "fanouts lacks"),
        ({CITES: [1], WRITES: [1, 1]}, {}, "same number of hops"),
        ({CITES: [1], WRITES: [1], ABOUT: [1]}, {}, "none of the graph's"),
        ([1], {"venue": [0]}, "none of the graph's"),
        ([1], [0], "must be a dict"),
    ],
)
def test_bad_types(fanouts, seeds, message):
    graph = fs.Graph.from_edge_index({CITES: [[0], [0]], WRITES: [[0], [0]]})
    with pytest.raises((TypeError, ValueError), match=message):
        fs.NeighborSampler(graph, fanouts).sample(seeds, 0)
