"""Captured training ends where uncaptured training does."""

import contextlib
from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler

import featstore as fs
from featstore.capturing import optimisers
from tests.capturing.training import CAN_FUSE, Model, adam, batches, compare, make_batch, usual_step
from tests.support import traces_blocks

OPTIMISERS = {
    "fused Adam": adam,
    "plain Adam": lambda given: torch.optim.Adam(given, lr=0.01),
    "AdamW": lambda given: torch.optim.AdamW(given, lr=0.01, foreach=True),
    "SGD": lambda given: torch.optim.SGD(given, lr=0.05, momentum=0.9),
    "Adagrad": lambda given: torch.optim.Adagrad(given, lr=0.05),
}


@pytest.mark.parametrize("make", OPTIMISERS.values(), ids=OPTIMISERS)
def test_any_optimiser(gpu, make):
    def train(model, wrap):
        step = wrap(usual_step(model, optimiser := make(model.parameters())))
        return [step(batch) for batch in batches(10, gpu)], optimiser.state_dict()

    stats = compare(train, gpu)
    assert (stats.uncaptured, stats.replays) == (1, 9)


@pytest.mark.parametrize("make", [torch.optim.Adam, partial(torch.optim.AdamW, amsgrad=True)])
def test_a_fused_step_in_pieces_gives_the_same_bits(device, make, monkeypatch):
    if not CAN_FUSE:
        pytest.skip("torch 2.3 has no fused Adam on the CPU")
    weights, cuts, cut = [], [], optimisers._in_pieces
    monkeypatch.setattr(optimisers, "_in_pieces", lambda *a: cuts.append(cut(*a)) or cuts[-1])
    for mode in (optimisers.SpreadAdam(), contextlib.nullcontext()):
        torch.manual_seed(0)
        layer = torch.nn.Linear(300, 128).to(device)
        optimiser = make(layer.parameters(), weight_decay=0.1, fused=True)
        for _ in range(3):
            layer(torch.randn(4, 300).to(device)).square().sum().backward()
            with mode:
                optimiser.step()
        weights.append([layer.state_dict(), optimiser.state_dict()])
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert [len(pieces[0]) for pieces in cuts] == [20] * 3


@pytest.mark.gpu
@pytest.mark.usefixtures("can_record")
def test_a_capturable_optimiser_with_a_tensor_for_its_rate():
    def train(model, wrap):
        rate = torch.tensor(0.01, device="cuda")
        step = wrap(usual_step(model, torch.optim.Adam(model.parameters(), rate, capturable=True)))
        for batch in batches(10, "cuda"):
            step(batch)
            rate.mul_(0.8)

    assert compare(train, "cuda").replays == 9


@pytest.mark.parametrize("where", ["inside", "outside", "every fourth call", "on request"])
def test_200_steps_with_a_scheduler_and_an_oversized_batch(gpu, where):
    def train(model, wrap):
        optimiser = adam(model.parameters())
        scheduler = lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=201)

        def update():
            optimiser.step()
            optimiser.zero_grad()

        @wrap
        def step(batch, updates):
            loss = model.loss(batch)
            loss.backward()
            if updates:
                update()
            return loss

        losses = []
        for number, batch in enumerate(batches(200, gpu, oversized=[77])):
            is_due = where in ("inside", "outside") or number % 4 == 3
            is_inside = where in ("inside", "on request")
            losses.append(step(batch, is_due and is_inside).detach())
            if is_due:
                if not is_inside:
                    update()
                scheduler.step()
        return losses

    assert compare(train, gpu, 1e-3).replays >= 196


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("inside", [True, False])
def test_gradients_are_as_the_step_leaves_them(gpu, set_to_none, inside):
    def train(model, wrap):
        model.unused = torch.nn.Parameter(torch.zeros(3, device=gpu))

        @wrap
        def step(batch):
            if inside:
                model.zero_grad(set_to_none)
            model.loss(batch).backward()

        seen = []
        for batch in batches(8, gpu, oversized=[2, 4, 6]):
            if not inside:
                model.zero_grad(set_to_none)
            step(batch)
            seen.append([None if p.grad is None else p.grad.clone() for p in model.parameters()])
        return seen

    assert compare(train, gpu).replays == 6


@pytest.mark.parametrize("keep", [lambda grad: grad, lambda grad: grad.detach()[:2]])
def test_a_gradient_that_is_kept_never_changes(gpu, keep):
    def train(model, wrap):
        step, kept = wrap(usual_step(model, adam(model.parameters()))), []
        for number, batch in enumerate(batches(8, gpu)):
            step(batch)
            if number > 2:
                kept.append(keep(model.layers[1].lin_r.weight.grad))
        return kept

    assert compare(train, gpu).replays == 7


def test_gradients_are_not_copied_out_unless_they_are_kept(gpu):
    model = Model(gpu)
    step, addresses = fs.capture(usual_step(model, adam(model.parameters()))), []
    batch = make_batch(0, gpu)
    for number in range(6):
        step(batch)
        addresses.append(model.layers[0].lin_l.bias.grad.data_ptr())
        if number == 3:
            model.zero_grad()
    assert len(set(addresses[1:])) == 1 and step.stats().recordings == 2


def test_clipping_two_optimisers_and_work_after_them(gpu):
    def train(model, wrap):
        first, second = adam(model.layers[0].parameters()), model.layers[1].parameters()
        second = torch.optim.SGD(second, lr=0.1)
        average = torch.zeros_like(model.layers[1].lin_r.weight)

        @wrap
        def step(batch):
            model.zero_grad()
            model.loss(batch).backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            second.step()
            first.step()
            average.lerp_(model.layers[1].lin_r.weight.detach(), 0.1)
            return {"norm": norm, "seeds": batch.num_seeds}

        return [step(batch) for batch in batches(8, gpu)], average

    assert compare(train, gpu).replays == 7


def test_two_steps_add_to_the_gradients_of_one_model(gpu):
    def train(model, wrap):
        optimiser = adam(model.parameters())
        first = wrap(lambda batch: model.loss(batch).backward())
        second = wrap(lambda batch: model(batch).square().mean().backward())
        for number, batch in enumerate(batches(9, gpu)):
            first(batch)
            second(batch)
            if number % 2:
                optimiser.step()
                optimiser.zero_grad()

    assert compare(train, gpu).replays >= 6


def test_evaluation_between_epochs(gpu):
    def train(model, wrap):
        step, scores = wrap(usual_step(model, adam(model.parameters()))), []
        predict = wrap(lambda batch: (model(batch), batch.labels))
        for mode in (torch.inference_mode, torch.no_grad, torch.inference_mode):
            model.train()
            scores += [step(batch).detach() for batch in batches(4, gpu)]
            model.eval()
            with mode():
                scores += [predict(batch) for batch in batches(7, gpu)]
                scores.append(model(make_batch(9, gpu)))
        return scores

    assert compare(train, gpu).replays == 11


@pytest.mark.parametrize("outside", [False, True])
def test_autocast(gpu, outside):
    def train(model, wrap):
        optimiser, head = torch.optim.SGD(model.parameters(), lr=0.5), model.layers[0].lin_r

        @wrap
        def step(batch):
            with torch.autocast(gpu.type, torch.bfloat16):
                loss = model.loss(batch) + head(batch["feat"]).float().square().mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            return loss

        losses = []
        for batch in batches(8, gpu):
            with torch.autocast(gpu.type, torch.bfloat16, enabled=outside):
                losses.append(step(batch))
        return losses

    assert compare(train, gpu, 2e-2).replays == 7


@pytest.mark.parametrize("scheduled", [False, True])
def test_a_grad_scaler_skips_the_same_steps(gpu, scheduled):
    def train(model, wrap):
        optimiser = adam(model.parameters())
        scaler = torch.amp.GradScaler(gpu.type, growth_interval=3)

        @wrap
        def step(batch):
            optimiser.zero_grad()
            scaler.scale(model.loss(batch)).backward()
            scaler.step(optimiser)
            scaler.update()

        scales = []
        for number, batch in enumerate(batches(10, gpu)):
            if number == 5:
                batch["feat"][0] = torch.inf
            step(batch)
            scales.append(scaler.get_scale())
            optimiser.param_groups[0]["lr"] *= 0.9 if scheduled else 1
        assert scales[5] == scales[4] / 2
        return scales

    assert compare(train, gpu).replays == 8


@pytest.mark.gpu
@pytest.mark.usefixtures("can_record")
def test_dropout_draws_afresh_at_each_replay():
    model, batch = Model("cuda", dropout=0.5), make_batch(0, "cuda")
    predict = fs.capture(torch.no_grad()(model))
    assert len({predict(batch).sum().item() for _ in range(6)}) == 6
    assert predict.stats().replays == 5
    model.eval()
    for _ in range(3):
        torch.testing.assert_close(predict(batch), model(batch))


def test_a_method_a_step_within_a_step_and_a_module_made_at_each_call(gpu):
    def train(model, wrap):
        class Trainer:
            def __init__(self):
                self.model, self.optimiser = model, adam(model.parameters())

            @wrap
            def step(self, batch):
                self.optimiser.zero_grad()
                loss = self.backward(batch)
                self.optimiser.step()
                return loss

            @wrap
            def backward(self, batch):
                loss = torch.nn.CrossEntropyLoss()(self.model(batch), batch.labels)
                loss.backward()
                return loss

        trainer = Trainer()
        return [trainer.step(batch) for batch in batches(8, gpu, oversized=[1, 3, 5])]

    assert compare(train, gpu).replays == 6


def test_a_step_without_arguments(gpu):
    def train(model, wrap):
        whole, update = make_batch(0, gpu), usual_step(model, adam(model.parameters()))
        step = wrap(lambda: update(whole))
        return [step() for _ in range(5)]

    assert compare(train, gpu).replays == 4


@traces_blocks
def test_a_compiled_model_is_compiled_once():
    compilations, model = [], Model("cpu")
    compiled = torch.compile(model, backend=lambda graph, _: compilations.append(1) or graph)
    step = fs.capture(lambda batch: compiled(batch).sum().backward())
    for batch in batches(4, "cpu"):
        step(batch)
    assert len(compilations) == 1


def test_on_the_cpu_it_calls_the_step():
    def train(model, wrap):
        step = wrap(usual_step(model, adam(model.parameters())))
        return [step(batch).item() for batch in batches(4, "cpu")]

    assert compare(train, "cpu", 0) == fs.CaptureStats(uncaptured=4)
    with pytest.raises(TypeError, match="function of a step, not 3"):
        fs.capture(3)
