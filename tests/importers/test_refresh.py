import shutil

import numpy as np
import pytest

import featstore as fs
from tests.importers.test_lists import EDGES, NODES, OPTIONS
from tests.stores import assert_same_store, edges_of
from tests.support import ROOT, assert_same

OLD, NEW = {"id": ["a", "b"], "x": [1, 2]}, {"id": ["c"], "x": [3]}


@pytest.fixture
def refresh(bring, tmp_path):
    return lambda **options: bring(like=tmp_path / "out.fs", **options)


def test_like_keeps_the_old_tables_meaning(bring, tmp_path):
    tables = {"t": {"id": [1, 2], "p": [1, 2], "q": [3, 4]}, "w": np.array([0.5, 1.5])}
    edges, like = {"src": [1, 2], "dst": [2, 1], "x": [5, 6]}, tmp_path / "out.fs"
    bring(nodes={"id": [1, 2], "a": [0.5, 1]}, edges=edges, edge_features=["x"], tables=tables)
    for options, message in (
        ({"tables": {"w": np.zeros(1)}}, "1 rows for 'w', but 2 nodes"),
        ({"tables": {"feat": {"id": [1], "a": [9]}}}, "was made from columns"),
        ({"nodes": {"id": [1], "a": [9]}, "label": "a"}, "cannot be the label"),
        ({"edges": [(1, 1)], "edge_features": []}, "'edge_feat' has no rows for the new edges"),
    ):
        with pytest.raises(ValueError, match=message):
            bring(like=like, **options)
    assert bring(like=like, tables={"t": {"id": [2], "q": [8], "p": [7]}})["t"][:].tolist() == [
        [1, 3],
        [7, 8],
    ]
    tables = {"t": {"id": [3], "p": [0], "q": [0]}, "w": np.array([9])}
    assert bring(like=like, nodes={"id": [3], "a": [1]}, tables=tables)["w"][:].tolist() == [
        0.5,
        1.5,
        9,
    ]


def test_like_keeps_rows_transforms_and_options(bring, tmp_path):
    old = bring(nodes=NODES, edges=EDGES, undirected=True, storage="float16", **OPTIONS)
    nodes = {"age": [50, 20], "user": ["d", "c"], "town": ["Rome", "Lima"], "kind": ["ant", "cat"]}
    new = bring(nodes=nodes | {"split": ["train", "test"]}, like=tmp_path / "out.fs")
    assert new.ids.decode(range(4)).tolist() == ["c", "a", "b", "d"]
    assert new["feat"][:, 0].tolist() == pytest.approx([0, -1.2247, 0, 3.674], abs=2e-3)
    assert new["feat"].storage == "float16" and new["categories"][:, 0].tolist() == [1, 1, 1, 0]
    assert new["label"][:].tolist() == [0, -1, 0, 2] and new.class_names == ["cat", "dog", "ant"]
    assert [new[f"{name}_ids"][:].tolist() for name in ("train", "valid", "test")] == [
        [3],
        [2],
        [0, 1],
    ]
    assert edges_of(new.graph) == edges_of(old.graph) and new.graph.num_nodes == 4
    newer = bring(edges={"from": ["d"], "to": ["a"], "weight": [3]}, like=tmp_path / "out.fs")
    assert edges_of(newer.graph) == [[1, 3], [3, 1]]
    assert_same(newer["feat"][:], new["feat"][:])
    with pytest.raises(ValueError, match="the old 'feat' has no rows for the new nodes"):
        bring(edges={"from": ["e"], "to": ["a"], "weight": [3]}, like=tmp_path / "out.fs")
    with pytest.raises(ValueError, match="reuses the old transforms, so log"):
        bring(nodes=nodes, log=True, like=tmp_path / "out.fs")
    assert_same_store(fs.open(tmp_path / "out.fs"), newer)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (np.array([[4], [5]]), np.array([[6]]), [4, 5, 6]),
        (np.array([4, 5]), np.array([[6]]), [4, 5, 6]),
        (np.array([4097, -1]), np.array([6], np.float16), [4097, -1, 6]),
        (np.array([4, -1]), np.array([0.5]), [4, np.nan, 0.5]),
        (None, np.array([6], np.uint8), [-1, -1, 6]),
        (None, np.array([False]), [-1, -1, 0]),
        (None, np.array([0.5]), [np.nan, np.nan, 0.5]),
    ],
)
def test_unlisted_nodes_keep_their_labels_or_have_none(bring, refresh, old, new, expected):
    bring(nodes=OLD, tables={} if old is None else {"label": old})
    np.testing.assert_array_equal(refresh(nodes=NEW, tables={"label": new})["label"][:], expected)


@pytest.mark.filterwarnings("error:The given NumPy array is not writable")
def test_a_saved_column_of_labels_is_kept(bring, refresh, tmp_path):
    store = bring(nodes=OLD)
    store["label"] = np.array([[0.5], [1.5]], np.float32)
    store.save(tmp_path / "out.fs")
    assert refresh(nodes=NEW | {"label": [2.5]})["label"][:].tolist() == [0.5, 1.5, 2.5]


def test_labels_of_another_width_need_every_old_node(bring, refresh, tmp_path):
    old = bring(nodes=OLD, tables={"label": np.eye(2)})
    with pytest.raises(ValueError, match=r"shape \(2, 2\) and the new one \(3, 3\), so 2 of"):
        refresh(nodes=NEW, tables={"label": np.ones((1, 3))})
    assert_same_store(fs.open(tmp_path / "out.fs"), old)
    assert refresh(tables={"label": np.eye(2, 3)})["label"][:].tolist() == [[1, 0, 0], [0, 1, 0]]


def test_a_mask_speaks_only_for_the_listed_nodes(bring, refresh):
    bring(nodes=OLD, tables={"train_ids": np.array([True, True])})
    nodes, mask = {"id": ["c", "b"], "x": [3, 2]}, np.array([True, False])
    assert refresh(nodes=nodes, tables={"train_ids": mask})["train_ids"][:].tolist() == [0, 2]
    assert refresh(tables={"train_ids": {"id": ["b"]}})["train_ids"][:].tolist() == [1]


def test_a_refresh_without_labels_does_not_forget_their_column(bring, refresh):
    bring(nodes=OLD | {"kind": ["cat", "dog"]}, label="kind")
    assert refresh(nodes=NEW, label=False)["label"][:].tolist() == [0, 1, -1]
    assert refresh(nodes=NEW | {"kind": ["dog"]})["label"][:].tolist() == [0, 1, 1]


def test_replacing_a_store_is_reported(bring, refresh, capsys):
    bring(nodes=OLD)
    refresh(nodes=NEW)
    assert "the store that was in" not in capsys.readouterr().out
    assert len(bring(nodes=NEW).ids) == 1
    assert "the store that was in" in capsys.readouterr().out


def test_the_imported_version_1_store_is_refreshed_by_its_options(refresh, tmp_path):
    """Never regenerate this folder: it stands for what users have stored."""
    shutil.copytree(ROOT / "tests/data/version1-imported.fs", tmp_path / "out.fs")
    assert edges_of(fs.open(tmp_path / "out.fs").graph) == [[0, 1], [1, 0]]
    store = refresh(
        nodes={"age": [5], "key": [9], "town": ["Oslo"], "kind": ["cat"], "part": ["valid"]},
        edges={"to": [70], "by": [9], "weight": [2]},
        tables={"extra": {"key": [9], "q": [8], "p": [7]}},
    )
    assert store.ids.decode(range(3)).tolist() == [70, 50, 9] and store["feat"].storage == "float16"
    assert {key: view[:].tolist() for key, view in store.items()} == {
        "feat": [[1, 2], [3, 2], [5, 2]],
        "label": [1, 0, 0],
        "extra": [[2, 4], [1, 3], [7, 8]],
        "edge_feat": [[2]],
        "train_ids": [0],
        "valid_ids": [2],
        "test_ids": [1],
    }
    assert edges_of(store.graph) == [[0, 2], [2, 0]]
