"""A step that cannot be captured runs as it is, with one warning, and loses no update."""

import inspect
import random
import types
import warnings

import numpy as np
import pytest
import torch

import featstore as fs
from featstore.capturing import step as steps
from tests.capturing.simulated import SimulatedGpu
from tests.capturing.training import Model, adam, batches, compare, make_batch, usual_step
from tests.support import skip_without_storage_counts


def warning_of(train, device):
    with pytest.warns(fs.FeatstoreWarning) as caught:
        stats = compare(train, device)
    (message,) = (str(w.message) for w in caught if w.category is fs.FeatstoreWarning)
    assert stats.replays == 0
    return message


WAITS = {
    "item": lambda loss, batch: loss.item(),
    "condition": lambda loss, batch: bool(loss > 0),
    "mask": lambda loss, batch: batch.labels[batch.labels > 0],
}


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_a_wait_is_named_by_its_line(gpu, wait):
    calls = []

    def train(model, wrap):
        update = usual_step(model, adam(model.parameters()))

        @wrap
        def step(batch):
            calls.append(1)
            wait(update(batch).detach(), batch)

        for batch in batches(6, gpu, oversized=[3, 4]):
            step(batch)

    line = inspect.getsourcelines(wait)[1]
    assert f"test_obstacles.py, line {line}): it waits for the GPU" in warning_of(train, gpu)
    assert len(calls) == 12


def test_a_wait_in_the_first_call_alone_is_no_obstacle(gpu):
    def train(model, wrap):
        update, known = usual_step(model, adam(model.parameters())), set()
        step = wrap(lambda batch: (known or known.add(int(batch.labels[0])), update(batch))[1])
        return [step(batch) for batch in batches(6, gpu)]

    assert compare(train, gpu).replays == 4


def test_a_counter_in_the_step_goes_on_counting(gpu):
    def train(model, wrap):
        optimiser, count = adam(model.parameters()), 0

        @wrap
        def step(batch):
            nonlocal count
            count += 1
            model.loss(batch).backward()
            if count % 4 == 0:
                optimiser.step()
                optimiser.zero_grad()

        for batch in batches(14, gpu):
            step(batch)
        return count

    assert "assigns to `count`" in warning_of(train, gpu)


@pytest.mark.parametrize("place", ["attribute", "key", "closure", "length"])
def test_a_counter_that_decides_when_to_update_is_never_frozen(gpu, place):
    def train(model, wrap):
        optimiser, count = adam(model.parameters()), 0
        run, state, log = types.SimpleNamespace(seen=0), {"done": 0}, []

        def attribute():
            run.seen += 1
            return run.seen

        def key():
            state["done"] += 1
            return state["done"]

        def closure():
            nonlocal count
            count += 1
            return count

        def length():
            log.append(1)
            return len(log)

        advance = locals()[place]

        @wrap
        def step(batch):
            model.loss(batch).backward()
            if advance() % 4 == 0:
                optimiser.step()
                optimiser.zero_grad()

        for batch in batches(9, gpu):
            step(batch)

    assert "assigns to" in warning_of(train, gpu)


def test_tensors_that_the_step_appends_are_all_there(gpu):
    def train(model, wrap):
        scores = []
        step = wrap(lambda batch: scores.append(model(batch).detach()))
        for batch in batches(6, gpu):
            step(batch)
        return scores

    assert "`scores`" in warning_of(train, gpu)


def test_a_step_that_takes_its_batch_from_an_iterator(gpu):
    def train(model, wrap):
        update, remaining = usual_step(model, adam(model.parameters())), iter(batches(5, gpu))
        step = wrap(lambda: update(next(remaining)))
        return [step() for _ in range(5)]

    assert "takes items from an iterator" in warning_of(train, gpu)


def test_a_step_that_loops_over_a_loader(monkeypatch):
    monkeypatch.setattr(steps, "backend_for", SimulatedGpu)
    store = fs.FeatureStore()
    store.graph = fs.Graph.from_edge_index(torch.randint(50, (2, 200)), 50)
    store["feat"] = torch.randn(50, 4)
    loader = fs.NeighborLoader(store, torch.arange(8), [2], 4, features=["feat"], device="cpu")
    epoch = fs.capture(lambda scale: sum(batch["feat"].sum() * scale for batch in loader))
    with pytest.warns(fs.FeatstoreWarning, match="takes batches from a loader"):
        for _ in range(3):
            epoch(torch.ones(()))
    assert epoch.stats().replays == 0


@pytest.mark.parametrize("make", [random.Random, np.random.default_rng, np.random.RandomState])
def test_random_numbers_from_a_generator_of_the_users(gpu, make):
    def train(model, wrap):
        generator = make(0)
        step = wrap(lambda batch: model(batch).detach() * float(generator.random()))
        return [step(batch) for batch in batches(4, gpu)]

    assert "random numbers on the CPU" in warning_of(train, gpu)


@pytest.mark.parametrize("in_list", [False, True])
def test_a_tensor_that_the_step_replaces_is_kept_up(gpu, in_list):
    def train(model, wrap):
        model.average, averages = torch.zeros(4, device=gpu), [torch.zeros(4, device=gpu)]

        @wrap
        @torch.no_grad()
        def step(batch):
            if in_list:
                averages[0] = averages[0].lerp(model(batch)[0], 0.5)
            else:
                model.average = model.average.lerp(model(batch)[0], 0.5)

        for batch in batches(6, gpu):
            step(batch)
        return model.average, averages

    assert ("`averages[0]`" if in_list else ".average`") in warning_of(train, gpu)


def test_a_number_that_changes_at_every_call_is_named(gpu):
    def train(model, wrap):
        step = wrap(lambda batch: model(batch).detach() * temperature)
        results = []
        for temperature, batch in enumerate(batches(14, gpu)):  # noqa: B007
            results.append(step(batch))
        return results

    assert "`temperature` keeps changing" in warning_of(train, gpu)


def test_a_scheduler_in_the_step_goes_on_stepping(gpu):
    def train(model, wrap):
        update = usual_step(model, optimiser := adam(model.parameters()))
        scheduler = torch.optim.lr_scheduler.StepLR(optimiser, 5)
        step = wrap(lambda batch: (update(batch), scheduler.step()))
        return [step(batch) for batch in batches(8, gpu)]

    assert "steps a scheduler" in warning_of(train, gpu)


@pytest.mark.parametrize("draw", [random.random, lambda: float(torch.rand(1).numpy()[0])])
def test_random_numbers_from_the_cpu(gpu, draw):
    def train(model, wrap):
        random.seed(0)
        step = wrap(lambda batch: model(batch).detach() * draw())
        return [step(batch) for batch in batches(4, gpu)]

    assert "random numbers on the CPU" in warning_of(train, gpu)


def test_a_backward_pass_outside_the_step(gpu):
    def train(model, wrap):
        step = wrap(model.loss)
        for batch in batches(4, gpu):
            step(batch).backward()

    assert "calls no backward()" in warning_of(train, gpu)


def test_a_grad_scaler_with_an_unfused_optimiser(gpu):
    def train(model, wrap):
        optimiser, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler(gpu.type)

        @wrap
        def step(batch):
            optimiser.zero_grad()
            scaler.scale(model.loss(batch)).backward()
            scaler.step(optimiser)
            scaler.update()

        for batch in batches(4, gpu):
            step(batch)

    assert "fused=True" in warning_of(train, gpu)


def test_an_optimiser_with_a_closure(gpu):
    def train(model, wrap):
        optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
        step = wrap(lambda batch: optimiser.step(lambda: model.loss(batch).backward()))
        for batch in batches(3, gpu):
            step(batch)

    assert "closure" in warning_of(train, gpu)


def test_an_optimiser_that_is_stepped_by_another_name(gpu):
    def train(model, wrap):
        optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
        update = optimiser.step
        step = wrap(lambda batch: (model.loss(batch).backward(), update()))
        for batch in batches(6, gpu):
            step(batch)
            optimiser.param_groups[0]["lr"] /= 2

    assert "steps a SGD in a way that cannot be followed" in warning_of(train, gpu)


def test_our_embedding(gpu):
    def train(model, wrap):
        table = torch.ones(500, 8)
        embedding = fs.nn.Embedding(fs.UnifiedTensor(table, device=gpu))
        sparse, update = (
            fs.optim.SGD([embedding], lr=1),
            usual_step(model, adam(model.parameters())),
        )

        @wrap
        def step(batch):
            batch["feat"] = embedding(batch.node_ids)
            update(batch)
            sparse.step()

        for batch in batches(4, gpu):
            step(batch)
        assert not table.eq(1).all()
        return table

    assert "featstore.nn.Embedding" in warning_of(train, gpu)


def test_arguments_and_results_that_a_graph_cannot_hold(gpu):
    rows, table = torch.ones(3, device=gpu), torch.nn.Embedding(4, 2, sparse=True).to(gpu)
    for text, step, make in [
        (
            "requires a gradient",
            lambda x: x.sum().backward(),
            lambda: rows.clone().requires_grad_(),
        ),
        ("new set at each call", lambda given: given[0] * 2, lambda: (rows, set())),
        ("returns a set", lambda x: {x.shape}, lambda: rows),
        ("sparse=False", lambda x: table(x).sum().backward(), rows.long),
    ]:
        step = fs.capture(step)
        with pytest.warns(fs.FeatstoreWarning, match=text):
            for _ in range(10):
                step(make())
        assert step.stats().replays == 0


def test_a_failed_recording_is_undone(gpu):
    """The error comes after the optimiser's step, and only while recording."""

    def train(model, wrap):
        optimiser, scaler, log = adam(model.parameters()), torch.amp.GradScaler(gpu.type), []

        def is_recording():
            if gpu.type == "cuda":
                return torch.cuda.is_current_stream_capturing()
            return (
                type(torch.utils._python_dispatch._get_current_dispatch_mode()).__name__
                == "Recorder"
            )

        @wrap
        def step(batch):
            loss = model.loss(batch)
            scaler.scale(loss).backward()
            scaler.step(optimiser)
            log.append(1)
            if is_recording():
                raise OSError("not now")
            scaler.update()

        for batch in batches(8, gpu):
            step(batch)
        return log

    assert "recording it raised OSError: not now" in warning_of(train, gpu)


def test_an_error_in_the_step_is_the_callers(gpu):
    step, rows = fs.capture(lambda rows, other: rows @ other), torch.ones(2, 2, device=gpu)
    for _ in range(3):
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            step(rows, rows[:1])
        assert step(rows, rows).sum() == 8
    assert step.stats().replays == 2
    assert not torch.nn.modules.module._global_forward_pre_hooks


def test_an_allocator_without_private_pools_and_a_shortage_of_memory(monkeypatch):
    skip_without_storage_counts()
    monkeypatch.setattr(steps, "backend_for", SimulatedGpu)

    def train(model, wrap):
        step = wrap(usual_step(model, adam(model.parameters())))
        return [step(batch) for batch in [make_batch(0, "cpu")] * 3 + batches(2, "cpu", [0])]

    monkeypatch.setattr(SimulatedGpu, "is_short_of_memory", lambda self: bool(self.pool))
    assert compare(train, "cpu").recordings == 2
    monkeypatch.setattr(SimulatedGpu, "refusal", lambda self: "there is no pool")
    assert "there is no pool" in warning_of(train, "cpu")


@pytest.mark.gpu
@pytest.mark.usefixtures("can_record")
def test_tensors_on_the_cpu():
    model, factor = Model("cuda").requires_grad_(False), torch.ones(())
    unused = fs.capture(lambda batch, factor: model(batch))
    for batch in batches(3, "cuda"):
        unused(batch, factor)
    assert unused.stats().replays == 2
    used = fs.capture(lambda batch, factor: model(batch) * factor)
    with pytest.warns(fs.FeatstoreWarning, match="CPU tensor among its arguments"):
        for number in range(5):
            torch.testing.assert_close(used(batch, factor.fill_(number)), model(batch) * number)
    with pytest.warns(fs.FeatstoreWarning, match="its batch is on the CPU"):
        fs.capture(lambda batch: model(batch.to("cuda")))(make_batch(0, "cpu"))


def statistics_modules():
    pyg = pytest.importorskip("torch_geometric.nn")
    yield from (torch.nn.BatchNorm1d(8), pyg.BatchNorm(8), pyg.LayerNorm(8), pyg.GraphNorm(8))
    yield from (pyg.InstanceNorm(8), pyg.PairNorm(), pyg.aggr.MeanAggregation())


def padded_batch(device):
    batch = make_batch(0, device).to_pyg()
    batch.node_mask = torch.ones(len(batch.x), dtype=torch.bool, device=device)
    return batch


@pytest.mark.parametrize("position", range(7))
def test_statistics_over_a_padded_batch_get_one_warning(position):
    module = list(statistics_modules())[position]
    step = fs.capture(lambda data: module(data.x))
    with pytest.warns(fs.FeatstoreWarning, match="counts the spare nodes") as caught:
        for _ in range(3):
            step(padded_batch("cpu"))
    assert len(caught) == 1


def test_statistics_that_spares_do_not_touch_get_no_warning():
    pyg = pytest.importorskip("torch_geometric.nn")
    norm, conv, by_row = torch.nn.BatchNorm1d(8), pyg.SAGEConv(8, 8), pyg.LayerNorm(8, mode="node")
    with warnings.catch_warnings():
        warnings.simplefilter("error", fs.FeatstoreWarning)
        fs.capture(lambda data: norm(data.x))(make_batch(0, "cpu").to_pyg())
        fs.capture(lambda data: norm(data.x[: data.batch_size]))(padded_batch("cpu"))
        fs.capture(lambda data: by_row(conv(data.x, data.edge_index)))(padded_batch("cpu"))
        fs.capture(lambda data: norm.eval()(data.x))(padded_batch("cpu"))
