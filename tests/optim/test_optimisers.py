import io
import os
import pickle

import pytest
import torch
import torch.distributed as dist

import featstore as fs
from featstore.kernels import steps
from featstore.optim import update
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
ROWS, BATCH = 200, 48
RULES = {
    "SGD": (torch.optim.SGD, {"lr": 0.3}),
    "Adagrad": (
        torch.optim.Adagrad,
        {"lr": 0.1, "lr_decay": 0.01, "initial_accumulator_value": 0.1},
    ),
    "Adam": (torch.optim.SparseAdam, {"lr": 0.01, "betas": (0.8, 0.99), "eps": 1e-6}),
}


def start(width=12):
    return torch.randn(ROWS, width, generator=torch.Generator().manual_seed(0))


def train(embedding, optimiser, numbers, rank=0, size=1):
    """On this rank's part of each batch. Ids repeat, and the table is read twice."""
    for number in numbers:
        generator = torch.Generator().manual_seed(number)
        ids = (torch.rand(2, BATCH, generator=generator) ** 3 * ROWS).long()[:, rank::size]
        targets = torch.randn(BATCH, 1, generator=generator)[rank::size]
        rows = embedding(ids[0]) + 0.5 * embedding(ids[1])
        optimiser.zero_grad()
        (rows - targets.to(rows.device)).square().sum(1).mean().backward()
        optimiser.step()


def by_torch(name, width=12):
    embedding = torch.nn.Embedding.from_pretrained(start(width), freeze=False, sparse=True)
    optimiser = RULES[name][0](embedding.parameters(), **RULES[name][1])
    train(embedding, optimiser, range(100))
    state = {key: own for key, own in optimiser.state[embedding.weight].items() if own is not None}
    return embedding.weight.detach(), state


def ours(name, table):
    embedding = fs.nn.Embedding(table)
    return embedding, getattr(fs.optim, name)([embedding], **RULES[name][1])


def assert_matches(name, embedding, optimiser):
    weight, state = by_torch(name, embedding.weight.shape[1])
    assert (weight - start(weight.shape[1])).abs().mean() > 0.05
    torch.testing.assert_close(embedding.weight, weight, atol=1e-5, rtol=0)
    own = optimiser.state_dict()["state"][0]
    assert own["step"] == 100 and own.keys() == state.keys() | {"step"}
    for key in own.keys() - {"step"}:
        torch.testing.assert_close(own[key], state[key], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("width", [12, 7])
@pytest.mark.parametrize("name", RULES)
def test_matches_torch_after_100_steps(device, name, width):
    embedding, optimiser = ours(name, fs.UnifiedTensor(start(width), device))
    train(embedding, optimiser, range(100))
    assert_matches(name, embedding, optimiser)


def resumed(name, tables, rank=0, size=1):
    """Stop after 40 steps, and go on from a file with another table."""
    first, second = (ours(name, table) for table in tables)
    train(*first, range(40), rank, size)
    torch.save([own.state_dict() for own in first], file := io.BytesIO())
    second[1].param_groups[0]["lr"] = 5
    for own, state in zip(second, torch.load(io.BytesIO(file.getvalue())), strict=True):
        own.load_state_dict(state)
    for run in (first, second):
        train(*run, range(40, 100), rank, size)
    assert_same(first[0].weight, second[0].weight)
    return second


@pytest.mark.parametrize("name", RULES)
def test_a_resumed_run_equals_an_unbroken_one(device, name):
    tables = [fs.UnifiedTensor(values, device) for values in (start(), torch.zeros(ROWS, 12))]
    assert_matches(name, *resumed(name, tables))


def as_two_workers(worker, store, device):
    torch.set_num_threads(1)
    for name in RULES:
        tables = [store[name, own].to(device) for own in ("first", "second")]
        assert_matches(name, *resumed(name, tables, worker.rank, 2))

    # Rank 1 has no backward pass, and then one of no rows; then the gradients outgrow their box.
    embedding = fs.nn.Embedding(store["wide"].to(device))
    optimiser = fs.optim.SGD([embedding], lr=1, average=False)
    for lists in ([None, None], [[3], None], [[3], []], [range(ROWS), [3]]):
        if lists[worker.rank] is not None:
            embedding(lists[worker.rank]).sum().backward()
        optimiser.step()
    assert embedding.weight[2:5, -1].tolist() == [-1, -4, -1]
    assert optimiser.state_dict()["state"][0]["step"] == 3

    alike = [fs.optim.SGD([fs.nn.Embedding(store[name, "first"])]) for name in ("SGD", "Adam")]
    optimiser.param_groups[0]["lr"] += worker.rank
    for own in (optimiser, alike[worker.rank]):
        with pytest.raises(RuntimeError, match="the ranks differ in the table, the settings"):
            own.step()
    optimiser.param_groups[0]["lr"] = -worker.rank
    with pytest.raises(
        ValueError if worker.rank else RuntimeError, match="lr must|failed on rank 1"
    ):
        optimiser.step()
    with pytest.raises(ValueError, match="ranks 0 and 1 do not share their Embeddings' tables"):
        fs.optim.Adam([fs.nn.Embedding(start())])
    os.environ["GROUP_RANK"] = str(worker.rank)
    with pytest.raises(ValueError, match="one host's memory, and ranks 0 and 1 are on two"):
        fs.optim.Adam([embedding])
    dist.destroy_process_group()
    os.environ["WORLD_SIZE"] = "1"
    with pytest.raises(RuntimeError, match="made for 2 rank"):
        optimiser.step()


def test_two_workers_take_the_step_of_the_joined_batch(device):
    store = fs.FeatureStore()
    store.empty("wide", (ROWS, 64))
    for name in RULES:
        store[name, "first"], store[name, "second"] = start(), torch.zeros(ROWS, 12)
    fs.launch(as_two_workers, store, device.type, workers=2)


@pytest.mark.parametrize("name", RULES)
def test_threads_and_the_kernel_give_the_same_bits(name, gpu, monkeypatch):
    monkeypatch.setattr(update, "_PIECE_BYTES", 4096)
    monkeypatch.setattr(update.placement, "core_share", lambda: 4)
    run, sides, weights = steps.run, [], []

    def record(*args):
        sides.append(args[5].device.type if args[5:] else "cpu")
        run(*args)

    monkeypatch.setattr(steps, "run", record)
    ids, gradient = torch.randperm(5000)[:4000], torch.randn(4000, 20) * 1e-3
    for device, threads in (("cpu", None), ("cuda", 0), ("cuda", None)):
        table = fs.UnifiedTensor(torch.ones(5000, 20), device, cpu_threads=threads)
        embedding, optimiser = ours(name, table)
        sides.clear()
        for _ in range(4):  # so each plan has a turn
            rows = embedding(ids)
            rows.backward(gradient.to(rows.device))
            optimiser.step()
        weights.append(embedding.weight)
        shared = device == "cuda" and threads is None and name != "SGD"
        assert set(sides) == ({"cpu", "cuda"} if shared else {device})
        assert_same(weights[-1], weights[0])


def test_groups_schedulers_closures_and_zero_grad(device):
    one, other = (fs.nn.Embedding(fs.UnifiedTensor(torch.zeros(3), device)) for _ in range(2))
    optimiser = fs.optim.SGD([{"params": [one]}, {"params": other, "lr": 8}], lr=2)
    scheduler = torch.optim.lr_scheduler.StepLR(optimiser, 1, 0.5)

    def closure():
        (loss := (one([0]) + other([1])).sum() + 7).backward()
        return loss

    closure()
    optimiser.zero_grad()
    closure()
    assert optimiser.step(closure) == 7
    scheduler.step()
    optimiser.step(closure)
    optimiser.step()
    assert (one.weight.tolist(), other.weight.tolist()) == ([-5, 0, 0], [0, -20, 0])


def test_a_grad_scaler_unscales_and_skips(device):
    embedding, dense = (
        fs.nn.Embedding(fs.UnifiedTensor(torch.zeros(3), device)),
        torch.ones(1, device=device),
    )
    optimisers = torch.optim.SGD([dense.requires_grad_()], 0), fs.optim.SGD([embedding], lr=1)
    scaler = torch.amp.GradScaler(device.type)
    for factor in (2, torch.inf, 3):
        scaler.scale((embedding([1]) * dense * factor).sum()).backward()
        for optimiser in optimisers:
            scaler.step(optimiser)
            optimiser.zero_grad()
        scaler.update()
    assert embedding.weight.tolist() == [0, -5, 0]
    scaler.unscale_(optimisers[1])
    with pytest.raises(RuntimeError, match="unscale_ cannot reach"):
        scaler.step(optimisers[1])


def test_an_overflow_that_the_scaler_cannot_see_is_told():
    embedding = fs.nn.Embedding(fs.UnifiedTensor(torch.zeros(3), "cpu")).half()
    dense, scaler = torch.ones(1, requires_grad=True), torch.amp.GradScaler("cpu")
    optimisers = torch.optim.SGD([dense], 0), fs.optim.SGD([embedding], lr=1)
    with pytest.warns(
        fs.FeatstoreWarning, match="keep overflowing at the loss scale 65536"
    ) as told:
        for _ in range(5):
            scaler.scale((embedding([1]).float() + dense).sum()).backward()
            for optimiser in optimisers:
                scaler.step(optimiser)
            scaler.update()
    assert len(told) == 1


def test_state_dict_hooks_run():
    optimiser, seen = ours("Adagrad", start())[1], []
    optimiser.register_state_dict_post_hook(lambda _, state: seen.extend(state["state"][0]))
    optimiser.register_load_state_dict_pre_hook(lambda _, state: state["inner"])
    optimiser.register_load_state_dict_post_hook(lambda _: seen.append("loaded"))
    optimiser.load_state_dict({"inner": optimiser.state_dict()})
    assert seen == ["step", "sum", "loaded"]


def test_state_is_handed_out_in_place_and_loaded_into_place():
    embedding, optimiser = ours("Adam", start())
    state = optimiser.state_dict()["state"][0]["exp_avg"]
    train(embedding, optimiser, range(1))
    assert state.any() and list(optimiser.state.values()) == [{"step": 1}]
    theirs = torch.nn.Embedding.from_pretrained(start(), freeze=False, sparse=True)
    train(theirs, peer := torch.optim.SparseAdam(theirs.parameters()), range(3))
    optimiser.load_state_dict(peer.state_dict())
    assert_same(state, peer.state[theirs.weight]["exp_avg"])
    for other in (ours("Adagrad", start())[1], ours("Adam", start(5))[1]):
        with pytest.raises(ValueError, match="Adam needs the state {'exp_avg': "):
            optimiser.load_state_dict(other.state_dict())
    assert optimiser.state_dict()["state"][0]["step"] == 3


def test_mistakes():
    one, adam = fs.nn.Embedding(start()), fs.optim.Adam
    for error, message, action in [
        (TypeError, "takes a list of Embeddings", lambda: adam(one)),
        (TypeError, "not a Parameter", lambda: adam(torch.nn.Linear(1, 1).parameters())),
        (ValueError, "not their parameters", lambda: adam([])),
        (ValueError, "a table twice", lambda: adam([one, fs.nn.Embedding(one.weight[9:])])),
        (ValueError, "lr must be 0 or more", lambda: adam([one], lr=-1)),
        (ValueError, "a beta must be 0 or more, and below 1", lambda: adam([one], betas=(0.9, 1))),
        (TypeError, "eps must be a number", lambda: adam([one], eps="small")),
        (NotImplementedError, "`momentum`", lambda: adam([{"params": one, "momentum": 0.9}])),
        (TypeError, "save its state_dict", lambda: pickle.dumps(adam([one]))),
    ]:
        with pytest.raises(error, match=message):
            action()
