"""Where a replay reads its arguments, and how many graphs a step keeps."""

import collections
import gc
import pickle
import weakref

import pytest
import torch

import featstore as fs
from featstore.capturing.cache import ADDRESS_SETS
from featstore.capturing.policy import KINDS_OF_CALL
from featstore.runtime import graph_inputs
from tests.capturing.training import Model, batches, make_batch


def total(rows, weights):
    return (rows * weights).sum(0)


def test_buffers_that_recur_are_read_where_they_lie_and_are_not_held(gpu):
    step = fs.capture(lambda rows, weights: (total(rows, weights), weights))
    sets = [(torch.empty(50, 4, device=gpu), torch.empty(4, device=gpu)) for _ in range(3)]
    for number in range(12):
        given = [buffer.normal_()[:] for buffer in sets[number % 3]]
        torch.testing.assert_close(step(*given), (total(*given), given[1]))
    assert step.stats() == fs.CaptureStats(replays=11, recordings=3, uncaptured=1)
    storage = weakref.ref(sets[0][1].untyped_storage())
    del sets, given
    assert storage() is None


def test_small_tensors_that_wander_do_not_cost_a_copy_of_the_large_one(gpu):
    step, sets = fs.capture(total), torch.empty(2, 50, 4, device=gpu)
    for number, weights in enumerate(torch.randn(20, 4, device=gpu)):
        rows = sets[number % 2].normal_()
        torch.testing.assert_close(step(rows, weights), total(rows, weights))
    assert step.stats() == fs.CaptureStats(replays=19, recordings=6, uncaptured=1)


def test_a_first_batch_that_lay_elsewhere_costs_no_copies_later(gpu):
    """The allocator may give a loader's buffers a part of an earlier batch's memory."""
    step, rows, weights = (
        fs.capture(total),
        torch.ones(50, 4, device=gpu),
        torch.ones(2, 4, device=gpu),
    )
    for position in (0, 0, 1, 1, 1):
        step(rows, weights[position])
    (placements,) = step._policy._graphs.values.values()
    assert step.stats().recordings == 2 and not placements._static
    assert step._policy in graph_inputs.steps


def test_kept_batches_and_results_never_change(gpu):
    model, kept = Model(gpu).requires_grad_(False), batches(12, gpu)
    step = fs.capture(model)
    results = [step(batch) for batch in kept]
    for batch, fresh, result in zip(kept, batches(12, gpu), results, strict=True):
        assert torch.equal(batch["feat"], fresh["feat"])
        assert torch.equal(batch.edge_index, fresh.edge_index)
        torch.testing.assert_close(result, model(fresh))
    assert (step.stats().recordings, step.stats().copies) == (ADDRESS_SETS + 1, 11 - ADDRESS_SETS)


def test_new_buffers_take_the_place_of_old_ones(gpu):
    step, weights = fs.capture(lambda rows: rows * 2), torch.randn(ADDRESS_SETS + 2, 4, device=gpu)
    for rows in [*weights[:-1], *[weights[-1]] * 20]:
        torch.testing.assert_close(step(rows), rows * 2)
    assert step.stats().copies == 7


def test_an_argument_that_the_step_writes_is_written(gpu):
    step = fs.capture(lambda rows, totals: totals.add_(rows.sum(0)))
    every, totals = torch.randn(9, 50, 4, device=gpu), torch.zeros(9, 4, device=gpu)
    for rows, own in zip(every, totals, strict=True):
        step(rows, totals=own)
    torch.testing.assert_close(totals, every.sum(1))
    assert step.stats().copies


def test_containers_numbers_and_strides_are_part_of_a_shape(gpu):
    pair = collections.namedtuple("Pair", "rows factor")
    step = fs.capture(lambda given: [pair(given["a"].rows * given["a"].factor, None)])
    rows = torch.arange(16, device=gpu).view(4, 4)
    for given in [pair(rows, 1), pair(rows, 1.0), pair(rows.T, 1), pair(rows, 2)] * 3:
        (result,) = step({"a": given})
        torch.testing.assert_close(result.rows, given.rows * given.factor)
    assert step.stats() == fs.CaptureStats(replays=8, recordings=4, uncaptured=4)


def test_pyg_data_and_hetero_data(gpu):
    pyg = pytest.importorskip("torch_geometric.data")

    @fs.capture
    def step(data, typed):
        data.x = data.x + 1  # as a transform would
        return data.x[: data.batch_size].sum() * data.num_nodes + typed.x_dict["a"].sum()

    for number in range(8):
        data, typed = make_batch(number, gpu).to_pyg(), pyg.HeteroData()
        typed["a"].x, typed["a", "to", "a"].edge_index = data.x * 2, data.edge_index
        expected = (data.x[:16] + 1).sum() * len(data.x) + 2 * data.x.sum()
        torch.testing.assert_close(step(data, typed), expected)
    assert step.stats().replays == 7


def test_many_shapes_in_turn_keep_few_graphs(gpu):
    step, every = fs.capture(torch.sum), [torch.ones(n, device=gpu) for n in range(1, 31)]
    with pytest.warns(fs.FeatstoreWarning, match="shapes or numbers keep changing.*pad=True"):
        assert [int(step(rows)) for rows in every * 4] == [*range(1, 31)] * 4
    assert step.stats().recordings == KINDS_OF_CALL
    for _ in range(12):
        step(every[-1])
    assert step.stats().recordings == KINDS_OF_CALL + 1


def test_a_number_that_changes_with_each_epoch_costs_one_warm_up(gpu):
    step, rows = fs.capture(lambda rows: rows * epoch), torch.ones(1, device=gpu)
    for epoch in range(2 * KINDS_OF_CALL):
        assert {int(step(rows)) for _ in range(12)} == {epoch}
    assert step.stats().uncaptured == 2 * KINDS_OF_CALL


def test_a_pickle_starts_afresh(gpu):
    step, rows = fs.capture(total), torch.ones(3, 2, device=gpu)
    for _ in range(3):
        step(rows, rows)
    copy = pickle.loads(pickle.dumps(step))
    assert copy.stats() == fs.CaptureStats() and copy(rows, rows).tolist() == [3, 3]


@pytest.mark.gpu
@pytest.mark.usefixtures("can_record")
def test_graphs_share_their_memory_and_reset_frees_it():
    def reserved():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved() >> 20

    step = fs.capture(lambda rows: rows.expand(64 << 20).mul(2).sum())  # by way of 256 MiB
    every, before = torch.ones(8, 1, device="cuda"), reserved()
    for rows in every:
        assert step(rows) == 2 * (64 << 20)
    assert step.stats().recordings == 5 and 256 <= reserved() - before < 400
    step.reset()
    assert reserved() - before < 64


@pytest.mark.parametrize("written", ["argument", "closure"])
def test_autograd_notices_what_a_replay_overwrites(gpu, written):
    """Or a backward pass outside the step would use the new values for the old."""
    given, kept, read = (torch.ones(4, device=gpu) for _ in range(3))
    step = fs.capture(lambda rows: (rows.add_(read), kept.add_(read))[0].sum())
    weight = torch.ones(4, device=gpu, requires_grad=True)
    for _ in range(3):
        step(given)
    stale, intact = weight * (given if written == "argument" else kept), weight * read
    step(given)
    intact.sum().backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.sum().backward()
    assert step.stats() == fs.CaptureStats(replays=3, recordings=1, uncaptured=1)
