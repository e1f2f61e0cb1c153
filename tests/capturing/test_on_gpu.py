"""What only a real GPU shows. Cases that could spoil a CUDA context have a process of their own."""

import gc
import sys
import tempfile
import threading
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import featstore as fs
from tests.capturing.test_obstacles import warning_of
from tests.capturing.training import adam, batches, compare, make_batch, usual_step
from tests.support import ROOT, run_python

pytestmark = pytest.mark.gpu


def in_own_process(*cases):
    """Run functions of this file one after another, and report every one that fails."""
    code = f"import {__name__} as cases; cases.run_cases({[case.__name__ for case in cases]})"
    env = dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo")
    run_python("-X", "faulthandler", "-c", code, cwd=ROOT, env=env)


def run_cases(names):
    warnings.simplefilter("error", fs.FeatstoreWarning)
    failed = []
    for name in names:
        print(name, flush=True)
        try:
            globals()[name]()
        except BaseException:
            traceback.print_exc(limit=-6)
            failed.append(name)
    sys.exit(f"failed: {failed}" if failed else 0)


def training_with(extra):
    def train(model, wrap):
        update = usual_step(model, adam(model.parameters()))
        step = wrap(lambda batch: (update(batch), extra(batch))[0])
        return [step(batch) for batch in batches(8, "cuda")]

    return train


def check_health():
    """Random numbers, the allocator and new recordings all still work."""
    assert not torch.cuda.is_current_stream_capturing() and gc.isenabled()
    assert torch.rand(4, device="cuda").sum() != torch.rand(4, device="cuda").sum()
    before = torch.cuda.memory_reserved()
    torch.empty(1 << 28, device="cuda")
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= before
    assert compare(training_with(lambda batch: None), "cuda").replays == 7


def a_wait_that_the_warm_up_cannot_see():
    def wait(batch):
        torch.rand(3, device="cuda")
        event = torch.cuda.Event()
        event.record()
        event.synchronize()

    assert "recording it raised" in warning_of(training_with(wait), "cuda")
    check_health()


def a_stream_that_is_never_joined():
    side = torch.cuda.Stream()

    def fork(batch):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.zeros(3, device="cuda")

    assert "recording it raised" in warning_of(training_with(fork), "cuda")
    check_health()


def a_blocking_gather():
    table = fs.UnifiedTensor(torch.randn(500, 8), device="cuda")
    message = warning_of(training_with(lambda batch: table[batch.node_ids]), "cuda")
    assert "non_blocking=True" in message
    check_health()


def an_interrupt():
    def interrupt(rows):
        if torch.cuda.is_current_stream_capturing():
            raise KeyboardInterrupt
        return rows + 1

    step, rows = fs.capture(interrupt), torch.ones(2, device="cuda")
    step(rows)
    with pytest.raises(KeyboardInterrupt):
        step(rows)
    check_health()


def an_autograd_graph_kept_from_the_default_stream():
    def train(model, wrap):
        kept = model.loss(make_batch(0, "cuda"))
        return training_with(lambda batch: None)(model, wrap), kept

    assert "tied to the default stream" in warning_of(train, "cuda")
    check_health()


def test_failed_recordings_leave_the_process_healthy():
    in_own_process(
        a_blocking_gather,
        an_interrupt,
        an_autograd_graph_kept_from_the_default_stream,
        a_wait_that_the_warm_up_cannot_see,
        a_stream_that_is_never_joined,
    )


def train_ddp(build, accumulates=False):
    def train(model, wrap):
        with build():
            parallel = DistributedDataParallel(model)
        optimiser = adam(model.parameters())

        @wrap
        def step(batch):
            loss = torch.nn.functional.cross_entropy(parallel(batch), batch.labels)
            loss.backward()
            if parallel.require_backward_grad_sync:
                optimiser.step()
                optimiser.zero_grad()
            return loss.detach()

        losses = []
        for number, batch in enumerate(batches(40, "cuda", oversized=[30])):
            with parallel.no_sync() if accumulates and number % 2 == 0 else torch.enable_grad():
                losses.append(step(batch))
        return losses

    return train


def join_group(backend):
    if dist.is_initialized():
        dist.destroy_process_group()
    dist.init_process_group(backend, f"file://{tempfile.mkdtemp()}/ranks", rank=0, world_size=1)


def ddp_over_gloo():
    join_group("gloo")
    assert "over gloo" in warning_of(train_ddp(fs.capture_stream), "cuda")


def ddp_over_nccl():
    join_group("nccl")
    assert compare(train_ddp(fs.capture_stream), "cuda", 1e-3).replays == 28


def ddp_with_no_sync():
    assert compare(train_ddp(fs.capture_stream, accumulates=True), "cuda", 1e-3).replays >= 15


def ddp_built_on_the_default_stream():
    assert "capture_stream" in warning_of(train_ddp(torch.enable_grad), "cuda")
    gc.collect()
    dist.destroy_process_group()


def test_ddp():
    in_own_process(ddp_over_gloo, ddp_over_nccl, ddp_with_no_sync, ddp_built_on_the_default_stream)


def under_rmm():
    fs.memory.use_rmm(pool="256MiB")
    assert "RMM" in warning_of(training_with(lambda batch: None), "cuda")


def test_under_rmm_it_runs_uncaptured():
    pytest.importorskip("rmm")
    in_own_process(under_rmm)


@pytest.mark.usefixtures("can_record")
def test_another_thread_may_allocate_launch_and_wait_meanwhile():
    stop, errors = threading.Event(), []

    def work():
        try:
            with torch.cuda.stream(stream := torch.cuda.Stream(priority=-1)):
                while not stop.is_set():
                    rows = torch.ones(1 << 20, device="cuda")
                    torch.empty(1 << 20, pin_memory=True).copy_(rows, non_blocking=True)
                    stream.synchronize()
                    assert rows.sum().item() == 1 << 20
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=work)
    thread.start()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "called a synchronizing")
            stats = compare(training_with(lambda batch: None), "cuda")
    finally:
        stop.set()
        thread.join()
    assert not errors and stats.replays == 7


@pytest.mark.usefixtures("can_record")
def test_calls_on_other_streams_keep_their_order():
    totals = torch.zeros(1 << 20, device="cuda")
    step = fs.capture(lambda rows: totals.add_(rows).sum())
    rows = torch.ones_like(totals)
    torch.cuda.synchronize()
    for _ in range(8):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(1_000_000)
            result = step(rows)
    torch.cuda.synchronize()
    assert result == 8 << 20 and step.stats().replays == 7


@pytest.mark.usefixtures("can_record")
def test_graphs_outlive_those_of_another_step():
    weight = torch.randn(256, 256, device="cuda")
    rows = torch.randn(20_000, 256, device="cuda")
    first, second = (fs.capture(lambda rows: rows.T @ (rows @ weight)) for _ in range(2))
    for _ in range(3):
        first(rows), second(rows)
    first.reset()
    torch.cuda.empty_cache()
    torch.testing.assert_close(second(rows), rows.T @ (rows @ weight), rtol=1e-3, atol=1)


@pytest.mark.usefixtures("can_record")
def test_a_compiled_model_is_compiled_once_and_captured():
    compilations = []

    def backend(graph, inputs):
        compilations.append(graph)
        return graph

    def train(model, wrap):
        torch.compiler.reset()
        compiled = torch.compile(model, backend=backend, dynamic=False)
        optimiser = adam(model.parameters())

        @wrap
        def step(batch):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(compiled(batch), batch.labels).backward()
            optimiser.step()

        for batch in batches(6, "cuda"):
            step(batch)

    assert compare(train, "cuda").replays >= 4 and len(compilations) == 2
