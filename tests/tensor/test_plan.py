import contextlib

import pytest
import torch

import featstore as fs
from featstore.kernels.gather import ONE_PASS, GatherKernel, Plan
from featstore.kernels.rows import Rows
from featstore.runtime import placement, trials
from featstore.tensor.sources import gather_plan
from featstore.tensor.sources.pinned import PinnedSource
from tests.support import assert_same

TRANSLATION_BOUND = gather_plan.Costs(in_sequence=2.5e-9, at_random=33e-9)
LINK_BOUND = gather_plan.Costs(in_sequence=2.5e-9, at_random=2.6e-9)


def table(gib, row_bytes):
    return Rows(0, int(gib * 2**30) // row_bytes, row_bytes, torch.float32)


def kind(plan):
    if plan.threads:
        return "shared"
    if plan.buckets:
        return "wide" if plan.blocks == ONE_PASS else "ordered"
    return "plain"


@pytest.mark.parametrize(
    ("costs", "gib", "row_bytes", "ids", "kinds"),
    [
        (TRANSLATION_BOUND, 53, 512, 500_000, "ordered shared shared"),
        (TRANSLATION_BOUND, 16, 64, 1_000_000, "shared shared"),  # the kernel alone has no hope
        (TRANSLATION_BOUND, 53, 512, 8_000_000, "ordered wide"),  # dense enough to fill the link
        (TRANSLATION_BOUND, 53, 512, 5000, "plain"),
        (TRANSLATION_BOUND, 16, 4096, 65_536, "ordered wide"),
        # Packing saves part-filled lines.
        (TRANSLATION_BOUND, 16, 400, 671_088, "ordered wide shared shared"),
        (LINK_BOUND, 53, 512, 500_000, "plain"),
        (LINK_BOUND, 0.25, 512, 500_000, "plain ordered wide"),  # if ids repeat, order pays
    ],
)
def test_proposals(costs, gib, row_bytes, ids, kinds):
    rows = table(gib, row_bytes)
    plans = gather_plan.propose(costs, rows, ids, threads=6, whole_gpu=True)
    assert " ".join(map(kind, plans)) == kinds
    assert {plan.threads for plan in plans} <= {0, 6}
    modest = gather_plan.propose(costs, rows, ids, threads=0, whole_gpu=False)
    assert {"plain", "ordered"} >= set(map(kind, modest))
    assert kind(modest[0]) == ("plain" if "plain" in kinds else "ordered")


def test_only_rows_that_grow_fourfold_get_more_blocks():
    rows, plans = Rows(0, 100, 64, torch.uint8), (Plan(16), Plan(8, 4096, 6))
    assert gather_plan.widen(plans, rows, torch.float16) == plans
    assert gather_plan.widen(plans, rows, torch.float32) == (Plan(32), Plan(16, 4096, 6))


def test_batches_of_about_one_size_share_their_plans():
    proposals = {
        gather_plan.propose(TRANSLATION_BOUND, table(2, 512), ids, 6, whole_gpu=True)
        for ids in range(300_000, 500_000, 999)
    }
    assert len(proposals) == 1


@pytest.fixture
def ran(monkeypatch):
    """The plans under which gathers have run."""
    plans, run = [], GatherKernel.run

    def record(self, call, plan, *args, **options):
        plans.append(plan)
        return run(self, call, plan, *args, **options)

    monkeypatch.setattr(GatherKernel, "run", record)
    return plans


def test_a_table_s_views_keep_to_the_plan_that_was_fastest(gpu, monkeypatch, ran):
    costs = {Plan(8): 3, Plan(8, 4096): 1, Plan(1, 4096, 2): 2}
    monkeypatch.setattr(PinnedSource, "plans", lambda *_: tuple(costs))
    monkeypatch.setattr(trials, "perf_counter", lambda: sum(costs[plan] for plan in ran))
    x, store = torch.randn(5000, 16), fs.FeatureStore()
    store["x"] = x
    for _ in range(3 * trials.ROUNDS + 5):
        ids = torch.randint(len(x), (3000,))
        assert_same(store["x"].to(gpu.device).gather(ids), x[ids])
    assert sorted(ran[:-5]) == sorted([*costs] * trials.ROUNDS)
    assert ran[-5:] == [Plan(8, 4096)] * 5


@pytest.mark.parametrize(
    ("how", "kinds"),
    [
        ("waits", "plain ordered wide"),
        ("side stream", "plain ordered ordered"),
        ("non_blocking", "plain plain plain"),
    ],
)
def test_only_a_gather_that_nothing_overlaps_takes_the_whole_gpu(gpu, monkeypatch, ran, how, kinds):
    monkeypatch.setattr(gather_plan, "measure", lambda *_: LINK_BOUND)
    x, ids = torch.randn(1 << 17, 128), torch.randint(1 << 17, (100_000,))
    u = fs.UnifiedTensor(x, gpu.device)
    with gpu.use(gpu.new_stream()) if how == "side stream" else contextlib.nullcontext():
        for _ in range(3):
            rows = u.gather(ids, non_blocking=how == "non_blocking")
        assert_same(gpu.download(rows), x[ids])
    assert " ".join(map(kind, ran)) == kinds


def test_rows_and_hits_are_right_while_plans_take_turns_and_after(gpu, monkeypatch, ran):
    monkeypatch.setattr(gather_plan, "measure", lambda *_: TRANSLATION_BOUND)
    monkeypatch.setattr(placement, "core_share", lambda: 4)
    x = torch.randn(200_000, 100)
    u, hits = fs.UnifiedTensor(x, gpu.device).cached("8MB", torch.arange(len(x))), 0
    for _ in range(4 * trials.ROUNDS + 2):
        ids = torch.randint(len(x), (200_000,))
        assert_same(u.gather(ids), x[ids])
        hits += int((ids >= len(x) - u.stats().cached_rows).sum())
    assert u.stats().cache_hits == hits > 0
    assert {"ordered", "wide", "shared"} <= set(map(kind, ran))
