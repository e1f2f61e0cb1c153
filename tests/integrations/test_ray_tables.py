"""From Arrow blocks to tables. None of this starts Ray."""

import weakref

import numpy as np
import pyarrow as pa
import pytest
import torch

import featstore as fs
from tests.support import assert_same, random_bits

ray = pytest.importorskip("ray")

from ray.data import extensions  # noqa: E402

from featstore.integrations.ray import from_dataset, records, tables, workers  # noqa: E402


def build(blocks, wanted=None, id_column="id", count=None, **options):
    blocks = [pa.table(block) for block in blocks]
    count = sum(map(len, blocks)) if count is None else count
    return tables.build(tables.Source(lambda: blocks, lambda: count), wanted, id_column, **options)


def scattered(**columns):
    """Shuffled blocks that are slices of one table, and two kinds of empty ones."""
    table = pa.table(columns)
    order = np.random.default_rng(0).permutation(len(table))
    table = table.append_column("id", pa.array(range(len(table)))).take(order)
    chunked = pa.concat_tables([table.slice(3, 2), table.slice(5, 4)])
    return [pa.table({}), table.slice(9), table.slice(0, 0), table.slice(0, 3), chunked]


def nested(rows, make=pa.list_):
    kind = pa.from_numpy_dtype(rows.dtype)
    for size in rows.shape[:0:-1]:
        kind = make(kind, size) if make is fixed else make(kind)
    return pa.array(rows.tolist(), kind)


def fixed(kind, size):
    return pa.list_(kind, size)


def variable(rows):
    return extensions.ArrowVariableShapedTensorArray.from_numpy(list(rows))


FORMS = {
    "list": nested,
    "large list": lambda rows: nested(rows, pa.large_list),
    "fixed list": lambda rows: nested(rows, fixed),
    "Arrow's tensor": pa.FixedShapeTensorArray.from_numpy_ndarray,
    "Ray's tensor": extensions.ArrowTensorArray.from_numpy,
    "Ray's variable tensor": variable,
}


@pytest.mark.parametrize("tail", [(1,), (5,), (2, 3), (2, 1, 3, 2)])
@pytest.mark.parametrize("form", FORMS)
def test_lists_and_tensors_of_any_rank(form, tail):
    rows = torch.randn(20, *tail)
    store = build(scattered(x=FORMS[form](rows.numpy())))
    assert list(store) == ["x"]
    assert_same(store["x"][:], rows)


@pytest.mark.parametrize("name", ["bool", "uint8", "int32", "int64", "float16", "float64"])
def test_every_bit_is_kept(name):
    rows = random_bits((20, 3), getattr(torch, name))
    tensors = extensions.ArrowTensorArray.from_numpy(rows.numpy())
    store = build(scattered(x=rows[:, 0].numpy(), y=tensors))
    assert_same(store["x"][:], rows[:, 0])
    assert_same(store["y"][:], rows)


def test_permuted_tensors_dictionaries_and_rows_without_values():
    rows = torch.randn(20, 2, 3, 4).permute(0, 2, 3, 1)
    kind = pa.fixed_shape_tensor(pa.float32(), (2, 3, 4), permutation=(1, 2, 0))
    flat = nested(rows.permute(0, 3, 1, 2).reshape(20, -1).numpy(), fixed)
    coded, none = pa.array([7, 9] * 10).dictionary_encode(), nested(np.empty((20, 0)))
    store = build(scattered(x=pa.ExtensionArray.from_storage(kind, flat), y=coded, z=none))
    assert_same(store["x"][:], rows)
    assert store["y"][:].tolist() == [7, 9] * 10
    assert store["z"].shape == (20, 0)


def test_columns_are_joined_in_the_order_given():
    a, b, c = torch.arange(20), torch.randn(20, 2, 2), torch.rand(20) < 0.5
    blocks = scattered(a=a.numpy(), b=nested(b.numpy()), c=c.numpy(), unread=["text"] * 20)
    wanted = {("user", "feat"): ["c", "b", "a"], "whole": ("a", "c"), "one": ["a"], "ids": "id"}
    store = build(blocks, wanted)
    assert_same(store["user", "feat"][:], torch.cat([c[:, None], b.view(20, 4), a[:, None]], 1))
    assert_same(store["whole"][:], torch.stack([a, c], 1))
    assert_same(store["one"][:], a[:, None])
    assert_same(store["ids"][:], a)
    store = build(blocks, ["b", "a"], dtype=torch.bfloat16)
    assert_same(store["b"][:], b.bfloat16())
    assert_same(store["a"][:], a)


def test_without_ids_rows_are_numbered_as_they_come():
    store = build([{"id": [5, 3]}, {}, {"id": [9]}], id_column=None)
    assert store["id"][:].tolist() == [5, 3, 9]


@pytest.mark.parametrize("storage", ["float16", "bfloat16", "int8"])
def test_compact_storage_equals_that_of_add(storage):
    rows = torch.randn(20, 2, 3) * torch.tensor([1, 100, 0]) + torch.tensor([0, 500, 2])
    blocks = scattered(x=nested(rows.numpy()), y=rows[:, 0, 0].numpy(), z=rows[:, 0, 0].numpy())
    store = build(blocks, storage={"x": storage, "y": storage})
    assert [view.storage for view in store.values()] == [storage, storage, None]
    assert_same(store["x"][:], fs.FeatureStore().add("x", rows, storage)[:])
    assert_same(store["y"][:], fs.FeatureStore().add("y", rows[:, 0, 0], storage)[:])


def test_blocks_are_let_go_and_a_large_one_is_cut():
    width, count, alive = 1024, 3000, []

    def blocks():
        for start in range(0, 4 * count, count):
            assert sum(ref() is not None for ref in alive) <= 1
            flat = np.repeat(np.arange(start, start + count, dtype=np.float32), width)
            alive.append(weakref.ref(flat))
            yield pa.table({"x": pa.FixedSizeListArray.from_arrays(flat, width)})

    assert max(len(part.ids) for part in records.parts(blocks(), None, None)) < count
    store = tables.build(tables.Source(blocks, lambda: 4 * count))
    assert_same(store["x"][:], torch.arange(4.0 * count)[:, None].expand(-1, width))


def test_adds_to_a_store():
    store = fs.FeatureStore(cpu_threads=1)
    store["kept"], store["x"] = torch.ones(3), torch.ones(3)
    assert build([{"id": [1, 0], "x": [4, 5]}], store=store) is store
    assert {key: u[:].tolist() for key, u in store.items()} == {"kept": [1, 1, 1], "x": [5, 4]}
    assert store["x"].cpu_threads == 1


GOOD = {"id": [0, 1], "x": [[1.0, 2.0], [3.0, 4.0]]}
SIDE_BY_SIDE = {"wanted": {"x": ["x", "y"]}, "dtype": torch.float16}
INT8 = {"storage": {"x": "int8"}}


def then(ids=(3, 2), x=GOOD["x"], **more):
    return [GOOD, {"id": list(ids), "x": x, **more}]


@pytest.mark.parametrize(
    ("blocks", "options", "message"),
    [
        (then([2, 2]), {}, "id 2 is repeated"),
        (then([2, 1]), {}, "id 1 is repeated"),
        (then([2, 4]), {}, "id 4 is out of range for 4 rows.*none missing"),
        (then([2, -1]), {}, "id -1 is out of range"),
        (then([2, 5]), {"count": 6}, "2 of the 6 rows have no record, and the first is 3"),
        (then([2, None]), {}, "record 3, as it came: column 'id' has no id"),
        (then([2, 2.5]), {}, "2.5, which is no id"),
        (then(["a", "b"]), {}, "'a', which is not an integer"),
        (then(x=[[1.0, 2.0], None]), {}, "row 2: column 'x' has a null"),
        (then(x=[[1.0, None], [1.0, 2.0]]), {}, "row 3: column 'x' has a null"),
        (then(x=[None, None]), {}, "row 3: column 'x' has a null"),
        (then(x=variable([np.ones(2), None])), {}, "row 2: column 'x' has a null"),
        (then(x=[[1.0, 2.0], [1.0]]), {}, "row 2: column 'x' is ragged"),
        (then(x=[[[1], [2]], [[3], []]]), {}, "row 2: column 'x' is ragged"),
        (then(x=variable([np.ones((2, 3)), np.ones((3, 2))])), {}, r"row 2.*shape \(3, 2\)"),
        (then(x=[[1.0], [2.0]]), {}, r"shape \(1,\), and in earlier records float64 of shape \(2,"),
        (then(x=[[1, 2], [3, 4]]), {}, "'x' is int64.*earlier records float64"),
        (then(x=["a", "b"]), {}, "'x' has the type string"),
        (then(y=[1, 2]), {}, r"columns \['x', 'y'\], and earlier ones \['x'\]"),
        ([GOOD, {"id": [2]}], {"wanted": ["x"]}, "no column 'x'"),
        ([GOOD], {"id_column": "node"}, "no column 'node'"),
        ([{"id": [0]}], {}, "only ids"),
        ([{}], {}, "no records"),
        ([{"id": [0], "x": [0.5], "y": [2049]}], SIDE_BY_SIDE, "'y' has 2049, which does not fit"),
        (then(x=[[1, 1e9], [1, 2]]), {"dtype": torch.float16}, r"row 3.*1e\+09.*does not fit"),
        (then(x=[[1, 1e9], [1, 2]]), {"storage": {"x": "float16"}}, "row 3, column 1"),
        (then(x=[[1, 2], [1, np.nan]]), INT8, "row 2 of 'x' has nan"),
        ([{"id": [0], "x": [1]}], INT8, "storage is for.*floats"),
        ([GOOD], {"storage": {"y": "float16"}}, "storage names 'y'"),
        ([GOOD], {"storage": {"x": "int4"}}, "storage must be one of"),
        ([GOOD], {"storage": "int8"}, "must be a dict"),
        ([GOOD], {"dtype": torch.int32}, "float types"),
        ([GOOD], {"wanted": "x"}, "tables must be"),
        ([GOOD], {"wanted": {"x": []}}, "needs a column's name"),
        ([GOOD], {"wanted": {3: "x"}}, "3 is not a key"),
    ],
)
def test_an_error_names_its_cause_and_leaves_the_store(blocks, options, message):
    store = fs.FeatureStore()
    before = store.add("x", torch.ones(3))
    with pytest.raises((ValueError, IndexError, TypeError), match=message):
        build(blocks, store=store, **options)
    assert list(store) == ["x"] and store["x"] is before
    assert before[:].tolist() == [1, 1, 1]


def test_needs_a_dataset():
    with pytest.raises(TypeError, match="needs a Ray Dataset, not Table"):
        from_dataset(pa.table(GOOD), id_column="id")


@pytest.mark.parametrize("tuning", [False, True])
def test_outside_ray_train_no_device_is_given(monkeypatch, tuning):
    monkeypatch.setattr("ray.tune.trainable.trainable_fn_utils._in_tune_session", lambda: tuning)
    assert workers.device() is None
