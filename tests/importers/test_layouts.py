"""Datasets in known layouts. Where their own library can write or read one, it does."""

import gzip
import os
import subprocess
import sys
import types
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import featstore as fs
from featstore.importers.datasets import processed
from featstore.importers.formats import archives
from tests.stores import assert_same_store, edges_of
from tests.support import ROOT, assert_same, run_script

X, Y = np.arange(12, dtype=np.float32).reshape(4, 3) / 8, np.array([2, np.nan, 0, 1])
EDGES = np.array([[0, 3, 2], [1, 1, 0]])
SPLIT = {"train": np.array([0, 2]), "valid": np.array([3]), "test": np.array([1])}
CITES, WRITES = ("paper", "cites", "paper"), ("author", "writes", "paper")


def write(root, files):
    for name, content in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".gz"):
            np.savetxt(path, content, "%s", ",")
        elif name.endswith(".pt"):
            torch.save(content, path)
        else:
            path.write_bytes(content) if isinstance(content, bytes) else np.save(path, content)
    return root


def check(store, kind=None, split=True):
    def table(name):
        return store[(kind, name) if kind else name][:]

    assert_same(table("feat")[:, :3].float(), torch.from_numpy(X))
    assert_same(table("label"), torch.tensor([2, -1, 0, 1]))
    assert edges_of(store.graph, kind and CITES) == EDGES.T.tolist()
    for name, ids in SPLIT.items() if split else ():
        assert_same(table(f"{name}_ids"), torch.from_numpy(ids))
    if kind:
        assert edges_of(store.graph, WRITES) == [[1, 0], [1, 3]]


def ogb_csv(root):
    files = {
        "edge": EDGES.T,
        "node-feat": X,
        "node-label": Y,
        "num-node-list": [4],
        "num-edge-list": [3],
    }
    files |= {"node_year": [2001, 2002, 2003, 2004], "edge-feat": X[:3]}
    write(root, {f"split/time/{name}.csv.gz": ids for name, ids in SPLIT.items()})
    return write(root, {f"raw/{name}.csv.gz": own for name, own in files.items()})


@pytest.mark.parametrize("name", ["ogbn_arxiv", "ogbn_products"])
def test_ogb_csv_equals_what_ogb_reads(bring, tmp_path, name):
    reader, both_ways = pytest.importorskip("ogb.io.read_graph_raw"), "products" in name
    store = bring(ogb_csv(tmp_path / name))
    (graph,) = reader.read_csv_graph_raw(tmp_path / name / "raw", both_ways, ["node_year"])
    assert sorted(edges_of(store.graph)) == sorted(graph["edge_index"].T.tolist())
    assert_same(store["node_year"][:], torch.from_numpy(graph["node_year"].copy()))
    assert_same(store["feat"][:], torch.from_numpy(graph["node_feat"]))
    check(bring(tmp_path / name / "raw", undirected=False))


@settings(deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.floats(-1e30, 1e30) | st.floats(-9, 9, width=32), min_size=1),
    st.sampled_from(["%r", "%g", "%.6f", "%.14f", "%.18e", "%d", " %g"]),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
)
def test_numbers_are_rounded_as_python_rounds_them(bring, tmp_path, numbers, form, end):
    cells = [form % number for number in numbers]
    raw = write(tmp_path / "ogb", {"raw/edge.csv": b"0,0\n"}) / "raw"
    (raw / "node-feat.csv").write_bytes("".join(f"{cell},-1{end}" for cell in cells).encode())
    assert_same(bring(raw)["feat"][:], torch.tensor([[float(cell), -1] for cell in cells]))


def test_ogb_csv_with_types(bring, tmp_path):
    files = {
        "num-node-dict": [["author", "paper", "Field"], [2, 4, 9]],
        "triplet-type-list": [CITES, WRITES],
    }
    files |= {"node-feat/paper/node-feat": X, "node-label/paper/node-label": Y}
    files |= {
        "relations/paper___cites___paper/edge": EDGES.T,
        "relations/author___writes___paper/edge": [[1, 0], [1, 3]],
    }
    write(tmp_path / "mag", {f"split/time/paper/{name}.csv.gz": ids for name, ids in SPLIT.items()})
    store = bring(
        write(tmp_path / "mag", {f"raw/{name}.csv.gz": own for name, own in files.items()})
    )
    check(store, "paper")
    assert store.graph.num_nodes == {"Field": 9, "author": 2, "paper": 4}


@pytest.mark.parametrize("typed", [False, True])
def test_ogb_npz_as_ogb_writes_it(bring, tmp_path, monkeypatch, typed):
    monkeypatch.chdir(tmp_path)
    saver = pytest.importorskip("ogb.io").DatasetSaver("ogbn-toy", typed, 1)
    graph, labels, split = {"edge_index": EDGES, "num_nodes": 4, "node_feat": X}, Y[:, None], SPLIT
    if typed:
        graph = {"edge_index_dict": {CITES: EDGES, WRITES: np.array([[1, 1], [0, 3]])}}
        graph |= {"num_nodes_dict": {"paper": 4, "author": 2}, "node_feat_dict": {"paper": X}}
        labels, split = {"paper": labels}, {name: {"paper": ids} for name, ids in SPLIT.items()}
    saver.save_graph_list([graph])
    saver.save_target_labels(labels)
    saver.save_split(split, "time")
    check(bring(saver.dataset_dir), "paper" if typed else None)


def test_mag240m(bring, tmp_path):
    files = {
        "paper/node_feat": X.astype(np.float16),
        "paper/node_label": Y,
        "paper___cites___paper/edge_index": EDGES,
    }
    files |= {"author___writes___paper/edge_index": [[1, 1], [0, 3]]}
    root = write(tmp_path / "mag", {f"processed/{name}.npy": own for name, own in files.items()})
    split = {
        "train": SPLIT["train"],
        "valid": SPLIT["valid"],
        "test-whole": SPLIT["test"],
        "test-dev": SPLIT["test"],
    }
    store = bring(
        write(
            root, {"meta.pt": {"paper": 4, "author": 5, "num_classes": 3}, "split_dict.pt": split}
        )
    )
    check(store, "paper")
    assert store.graph.num_nodes["author"] == 5 and store["paper", "feat"].dtype == torch.float16


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("headers", [False, True])
def test_igb(bring, tmp_path, typed, headers):
    files = {
        "paper/node_feat": np.pad(X, [(0, 0), (0, 1021)]),
        "paper/node_label_19": Y.astype(np.float32),
    }
    files = {name: own if headers else own.tobytes() for name, own in files.items()}
    files["paper__cites__paper/edge_index"] = EDGES.T.copy()
    if typed:
        files["author__writes__paper/edge_index"] = [[1, 0], [1, 3]]
    store = bring(
        write(tmp_path / "igb", {f"processed/{name}.npy": own for name, own in files.items()})
    )
    check(store, "paper" if typed else None, split=False)


def graphbolt(root, typed):
    def entry(path, kind, **fields):
        return {"format": "csv" if "csv" in path else "numpy", "path": path, **fields} | (
            {"type": kind} if typed else {}
        )

    files = {"cites.csv": b"0,1\n3,1\n2,0\n", "writes.npy": [[1, 1], [0, 3]], "data/x.npy": X}
    task = {"name": "classes"}
    for field, (name, ids) in zip(("train", "validation", "test"), SPLIT.items(), strict=True):
        files |= {f"{name}.npy": ids, f"{name}-y.npy": Y[ids]}
        data = [
            {"name": role, "format": "numpy", "path": f"{name}{end}.npy"}
            for role, end in (("seeds", ""), ("labels", "-y"))
        ]
        task[f"{field}_set"] = [{"type": "paper" if typed else None, "data": data}]
    nodes = [{"type": "paper", "num": 4}, {"type": "author", "num": 2}] if typed else [{"num": 4}]
    edges = [entry("cites.csv", ":".join(CITES)), entry("writes.npy", ":".join(WRITES))][
        : 1 + typed
    ]
    features = [entry("data/x.npy", "paper", domain="node", name="feat")]
    metadata = {
        "dataset_name": "toy",
        "graph": {"nodes": nodes, "edges": edges},
        "feature_data": features,
        "tasks": [task],
    }
    return write(root, files | {"metadata.yaml": yaml.dump(metadata).encode()})


@pytest.mark.parametrize("typed", [False, True])
def test_graphbolt(bring, tmp_path, typed):
    check(bring(root := graphbolt(tmp_path / "gb", typed)), "paper" if typed else None)
    text = (root / "metadata.yaml").read_text()
    for old, new, message in (
        ("data/x", "../x", "leaves the folder"),
        ("num:", "n:", "lacks the field 'num'"),
        ("graph:", "[", "not YAML"),
    ):
        (root / "metadata.yaml").write_text(text.replace(old, new))
        with pytest.raises(ValueError, match=message):
            bring(root)


@pytest.mark.parametrize("typed", [False, True])
def test_pyg_in_all_its_forms(bring, tmp_path, typed):
    pyg = pytest.importorskip("torch_geometric.data")
    fields = {
        f"{name[:3] if name == 'valid' else name}_mask": np.isin(range(4), ids)
        for name, ids in SPLIT.items()
    }
    fields = {name: torch.from_numpy(own) for name, own in (fields | {"x": X, "y": Y}).items()}
    data = pyg.Data(edge_index=torch.from_numpy(EDGES), **fields)
    if typed:
        edges = {
            CITES: {"edge_index": data.edge_index},
            WRITES: {"edge_index": torch.tensor([[1, 1], [0, 3]])},
        }
        data = pyg.HeteroData({"paper": fields, "author": {"num_nodes": 2}} | edges)
    check(expected := bring(data), "paper" if typed else None)
    path = write(tmp_path / "pyg", {"processed/data.pt": None}) / "processed/data.pt"
    for save in (
        lambda: pyg.InMemoryDataset.save([data], str(path)),
        lambda: torch.save(pyg.InMemoryDataset.collate([data]), path),
        lambda: torch.save(data, path, _use_new_zipfile_serialization=False),
        lambda: torch.save(data.to_dict(), path),
    ):
        save()
        for trusted in (False, True):
            assert_same_store(bring(tmp_path / "pyg", trust_pickle=trusted), expected)
    pyg.InMemoryDataset.save([data, data], str(path))
    with pytest.raises(ValueError, match="several graphs"):
        bring(path)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_pyg_with_sparse_tensors(bring, tmp_path, capsys, layout):
    pyg = pytest.importorskip("torch_geometric")
    adj_t = torch.zeros(4, 4).index_put_(tuple(torch.from_numpy(EDGES).flip(0)), torch.tensor(2.0))
    x, other = (dense.to_sparse(layout=layout) for dense in (torch.from_numpy(X), torch.eye(2)))
    edge_index = pyg.EdgeIndex(torch.from_numpy(EDGES), sparse_size=(4, 4)).sort_by("row")[0]
    for edges in ({"edge_index": edge_index}, {"adj_t": adj_t.to_sparse(layout=layout)}):
        data = pyg.data.Data(x=x, other=other, **edges)
        torch.save(data, tmp_path / "a.pt")
        for source, trusted in (
            (data, False),
            (tmp_path / "a.pt", False),
            (tmp_path / "a.pt", True),
        ):
            store = bring(source, trust_pickle=trusted)
            assert_same(store["feat"][:], torch.from_numpy(X))
            assert sorted(edges_of(store.graph)) == sorted(EDGES.T.tolist())
            assert ":other, which is sparse" in capsys.readouterr().out.partition("Left out")[2]
    assert store["edge_weight"][:].tolist() == [2, 2, 2]


def test_an_adj_t_of_torch_sparse_is_read_without_it(bring, tmp_path, monkeypatch):
    module = types.ModuleType("torch_sparse")
    monkeypatch.setitem(sys.modules, "torch_sparse", module)
    for name in ("SparseTensor", "SparseStorage"):
        setattr(module, name, type(name, (), {"__module__": "torch_sparse"}))
    adj_t = module.SparseTensor()
    adj_t.storage = module.SparseStorage()
    parts = {"_rowptr": torch.tensor([0, 1, 3]), "_col": torch.tensor([2, 0, 1]), "_row": None}
    vars(adj_t.storage).update(parts, _value=None, _sparse_sizes=(2, 5))
    torch.save({WRITES: {"adj_t": adj_t}}, tmp_path / "a.pt")
    monkeypatch.delitem(sys.modules, "torch_sparse")
    graph = bring(tmp_path / "a.pt").graph
    assert edges_of(graph, WRITES) == [[2, 0], [0, 1], [1, 1]]
    assert graph.num_nodes == {"author": 5, "paper": 2}


@pytest.mark.parametrize("layout", ["coo", "csr", "csc"])
def test_scipy(bring, tmp_path, layout):
    scipy = pytest.importorskip("scipy.sparse")
    scipy.save_npz(
        tmp_path / "a.npz", scipy.coo_matrix(([1, 1, 1], EDGES), (6, 6)).asformat(layout)
    )
    graph = bring(tmp_path / "a.npz").graph
    assert graph.num_nodes == 6 and sorted(edges_of(graph)) == sorted(EDGES.T.tolist())
    scipy.save_npz(tmp_path / "x.npz", scipy.coo_array(X).asformat(layout))
    store = bring(nodes=tmp_path / "x.npz", edges=tmp_path / "a.npz")
    assert_same(store["feat"][:], torch.from_numpy(X))
    assert sorted(edges_of(store.graph)) == sorted(EDGES.T.tolist())


def test_masks_that_are_ids_or_over_edges(bring, tmp_path):
    masks = {f"{name}_mask": ids for name, ids in SPLIT.items()}
    np.savez(tmp_path / "a.npz", x=X, y=Y, edge_index=EDGES.T, **masks)
    check(bring(tmp_path / "a.npz"))
    masks = {"train_mask": [True, False, True], "test_mask": [0, 1, 0]}
    for nodes in ({"x": X}, {}):
        store = bring({"edge_index": EDGES, **nodes, **masks})
        assert [store[f"{name}_edge_ids"][:].tolist() for name in ("train", "test")] == [
            [0, 2],
            [1],
        ]
        assert "train_ids" not in store


def test_labels_with_both_minus_one_and_nan_are_reported(bring, capsys):
    bring({"x": X, "y": [0, -1, np.nan, 1]})
    assert "'label' has 1 of -1 and 1 missing" in capsys.readouterr().out
    with pytest.warns(fs.FeatstoreWarning, match="If -1 is a class"):
        bring({"x": X, "y": [-1, -1, np.nan, 1]}, quiet=True)


@pytest.mark.parametrize("one_file", [False, True])
def test_ogb_splits_of_edges(bring, tmp_path, one_file):
    splits = {
        "train": {"edge": EDGES.T.copy()},
        "valid": {"edge": np.array([[1, 2]]), "edge_neg": torch.tensor([[3, 3], [0, 2]])},
    }
    root = write(tmp_path / "ogbl", {"raw/edge.csv.gz": EDGES.T, "raw/num-node-list.csv.gz": [4]})
    files = {"split_dict": splits} if one_file else splits
    store = bring(write(root, {f"split/time/{name}.pt": split for name, split in files.items()}))
    assert {key: store[key][:].tolist() for key in store} == {
        f"{name}_{field}": array.tolist()
        for name in splits
        for field, array in splits[name].items()
    }


def test_igb_full_has_no_label_where_it_is_padded(bring, tmp_path, monkeypatch):
    monkeypatch.setattr(processed, "_IGB_FULL_PAPERS", 4)
    monkeypatch.setattr(processed, "_IGB_FULL_LABELLED", {"label": 3, "label_2k": 2})
    files = {f"paper/node_label_{n}": np.float32([0, 5, 0, 0]).tobytes() for n in ("19", "2K")}
    files["paper__cites__paper/edge_index"] = EDGES.T.copy()
    store = bring(
        write(tmp_path / "igb", {f"processed/{n}.npy": data for n, data in files.items()})
    )
    assert store["label"][:].tolist() == [0, 5, 0, -1]
    assert store["label_2k"][:].tolist() == [0, 5, -1, -1]


@pytest.mark.skipif(not hasattr(torch, "float8_e8m0fnu"), reason="needs a newer torch")
def test_safetensors_with_a_type_that_no_table_holds(bring, tmp_path, capsys):
    from safetensors.torch import save_file

    tensors = {"x": torch.from_numpy(X).bfloat16(), "edge_index": torch.from_numpy(EDGES)}
    tensors |= {"scales": torch.ones(5).to(torch.float8_e8m0fnu), "seen": torch.eye(3).bool()}
    save_file(tensors, tmp_path / "a", {"made": "here"})
    store = bring(tmp_path / "a")
    assert_same(store["feat"][:], tensors["x"])
    assert_same(store["seen"][:], tensors["seen"])
    assert edges_of(store.graph) == EDGES.T.tolist()
    assert "a:scales has the type F8_E8M0" in capsys.readouterr().out.partition("Left out")[2]


def test_small_files_that_would_expand_without_bound(bring, tmp_path):
    nested = [0.0] * 10
    for _ in range(12):
        nested = [nested] * 10
    empty = torch.sparse_coo_tensor([[0], [0]], [1.0], (10**7, 10**6), check_invariants=True)
    for x, message in (
        (nested, "lists that repeat one another.* limit of 4,194,304 items"),
        (torch.ones(1).expand(10**9, 100), "tensors that repeat their values.* limit of 256.0 MiB"),
        ([torch.ones(10_000)] * 10_000, "tensors that repeat their values"),
        (empty, "limit is 65,536 cells for each value"),
    ):
        torch.save({"x": x}, tmp_path / "a.pt")
        with pytest.raises(ValueError, match=message):
            bring(tmp_path / "a.pt")
    torch.save({"x": torch.ones(1).expand(1000, 2), "y": [[3]] * 1000}, tmp_path / "a.pt")
    store = bring(tmp_path / "a.pt")
    assert (store["feat"][:].sum(), store["label"][:].sum()) == (2000, 3000)


class Acts:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("zipped", [False, True])
def test_pickled_code_runs_only_if_it_is_trusted(bring, tmp_path, zipped):
    content = {"x": torch.ones(2, 2), "other": Acts(tmp_path / "ran")}
    torch.save(content, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    np.savez(tmp_path / "a.npz", x=X, other=np.array([content["other"]]))
    with pytest.raises(ValueError, match="would run posix.mkdir.*--trust-pickle"):
        bring(tmp_path / "a.pt")
    assert list(bring(tmp_path / "a.npz")) == ["feat"] and not (tmp_path / "ran").exists()
    assert (
        list(bring(tmp_path / "a.pt", trust_pickle=True)) == ["feat"]
        and (tmp_path / "ran").exists()
    )


@pytest.mark.parametrize("piece", [1000, 1 << 16, -1])
def test_isal_inflates_a_member_whole_however_well_it_is_compressed(tmp_path, monkeypatch, piece):
    made, make = [], archives.isal_zlib.decompressobj
    monkeypatch.setattr(
        archives.isal_zlib, "decompressobj", lambda bits: made.append(make(bits)) or made[-1]
    )
    data = np.random.default_rng(0).bytes(100_000) + bytes(3_000_001)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x", data)
    with archives.opened(tmp_path / "a.zip") as archive:
        stream = archives.stream_of(archive, archive.getinfo("x"))
        assert b"".join(iter(lambda: stream.read(piece), b"")) == data
    assert [inflater.eof for inflater in made] == [True]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_spellings(bring, tmp_path, save):
    rest = {
        "idx_train": SPLIT["train"],
        "val_ids": SPLIT["valid"],
        "test_masks": [[0, 1, 0, 0], [1, 0, 0, 0]],
    }
    sparse = {
        "attr_indptr": [0, 3, 6, 9, 12],
        "attr_indices": [0, 1, 2] * 4,
        "attr_data": X.ravel(),
        "attr_shape": X.shape,
    }
    for arrays in (
        {"features": X, "labels": Y[:, None], "edges": EDGES.T},
        {"X": np.asfortranarray(X), "y": Y, "edge_index": EDGES.astype(np.uint16)},
        {"node_label": Y, "src": EDGES[0], "dst": EDGES[1], **sparse},
    ):
        save(tmp_path / "a.npz", **arrays, **rest)
        check(bring(tmp_path / "a.npz"))
    assert bring(tmp_path / "a.npz", split=1)["test_ids"][:].tolist() == [0]
    save(
        tmp_path / "a.npz",
        adj_indptr=[0, 2, 2, 3],
        adj_indices=[1, 2, 0],
        adj_data=[1, 1, 1],
        adj_shape=[3, 3],
    )
    assert edges_of(bring(tmp_path / "a.npz").graph) == [[0, 1], [0, 2], [2, 0]]


@pytest.mark.parametrize("name", ["a.npz", "a--split.npz"])
def test_a_single_split_is_no_choice(bring, tmp_path, name):
    np.savez(tmp_path / name, x=X, train_ids=SPLIT["train"], unused=1)
    with pytest.raises(ValueError, match="no choice of splits, so there is no split 1"):
        bring(tmp_path / name, split=1)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": X}, r"neither features nor edges .* only \['a'\]"),
        ({"x": X, "y": Y[:3]}, "a.npz:y has 3 rows, for 4 nodes"),
        (
            {"x": X, "edges": EDGES + 2},
            "a.npz:edges: 2 ids are out of range for the 4 nodes, first 5 at position 1",
        ),
        ({"x": X, "test_ids": [-1]}, "test_ids: 1 id is out of range"),
        ({"x": X, "edges": X}, r"shape \(2, E\) or \(E, 2\)"),
        ({"x": np.array(["a"])}, "a.npz:x holds <U1, not a dense array"),
    ],
)
def test_wrong_arrays(bring, tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises((ValueError, IndexError), match=message):
        bring(tmp_path / "a.npz")


def test_damaged_files(bring, tmp_path):
    np.savez(path := tmp_path / "a.npz", x=np.zeros((100_000, 3)))
    whole = path.read_bytes()
    for data in (whole[:-99], whole[:999_999] + b"\1" + whole[1_000_000:]):
        path.write_bytes(data)
        with pytest.raises(ValueError, match="a.npz.* is damaged or cut short"):
            bring(path)
    root = ogb_csv(tmp_path / "ogb")
    for text, message in (
        (b"0,1\n3,x\n2,0\n", "line 2: column '2' has 'x'"),
        (b"0,1\n", "1 edge, and .* says 3"),
    ):
        (root / "raw/edge.csv.gz").write_bytes(gzip.compress(text))
        with pytest.raises(ValueError, match=message):
            bring(root)
    with pytest.raises(ValueError, match="is not a dataset of OGB"):
        bring(root / "split")


def test_an_npz_larger_than_the_memory_that_the_process_may_take(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, dtype, shape in (
            ("x", "<f4", (1 << 20, 128)),
            ("edge_index", "<i8", (2, 1 << 24)),
        ):
            with archive.open(f"{name}.npy", "w") as file:
                np.lib.format.write_array(file, np.broadcast_to(np.ones(1, dtype), shape))
    code = """
        import resource
        fs.import_data({"x": torch.ones(999, 999), "edges": [[0], [1]]}, out="warm.fs")
        used = int(open("/proc/self/status").read().split("VmData:")[1].split()[0]) << 10
        resource.setrlimit(resource.RLIMIT_DATA, (used + (200 << 20), -1))
        store = fs.import_data("a.npz", out="a.fs", memory="64MiB")
        assert store["feat"][-1].all() and store.graph.num_edges == 1 << 24
    """
    run_script(tmp_path, code, cwd=tmp_path, env={"OMP_NUM_THREADS": "1"})


@pytest.mark.parametrize(
    ("name", "shape", "edges", "classes"),
    [
        ("cora", (2708, 1433), 10_556, 7),
        ("amazon_computers", (13_752, 767), 491_722, 10),
        ("tolokers", (11_758, 10), 519_000, 2),
    ],
)
def test_public_npz_files(bring, dataset, name, shape, edges, classes):
    store = bring(dataset(f"{name}.npz"))
    assert (store["feat"].shape, store.graph.num_edges, store["label"][:].max() + 1) == (
        shape,
        edges,
        classes,
    )
    ids = torch.cat([store[f"{own}_ids"][:] for own in SPLIT])
    assert len(ids.unique()) == len(ids) == (1640 if name == "cora" else shape[0])


def test_public_csv_files(bring, dataset):
    files = {
        name: dataset(f"facebook_{own}.csv")
        for name, own in (("nodes", "target"), ("edges", "edges"))
    }
    store = bring(**files, label="page_type", undirected=True)
    assert (len(store.ids), store.graph.num_edges) == (22_470, 2 * 171_002 - 179)
    assert store.class_names == ["company", "government", "politician", "tvshow"]
    assert fs.IdMap.fit(store["label"]).decode([0, 1]).tolist() == [3, 1] and "feat" not in store


@pytest.mark.parametrize("layout", ["coo", "csr", "csc"])
def test_a_sparse_matrix_as_edges_has_the_nodes_of_its_shape(bring, tmp_path, layout):
    scipy = pytest.importorskip("scipy.sparse")
    matrix = scipy.coo_matrix(([1, 1], ([2, 4], [0, 2])), (6, 3)).asformat(layout)
    scipy.save_npz(path := tmp_path / "a.npz", matrix)
    store = bring(edges=path)
    assert store.ids.decode(range(6)).tolist() == list(range(6))
    assert store.graph.num_nodes == 6 and store.graph.edge_index().tolist() == [[2, 4], [0, 2]]
    edges = [{"type": ["user", "buys", "item"], "file": [path, path]}]
    store = bring(spec={"nodes": {"user": {}, "item": {}}, "edges": edges})
    assert store.graph.num_nodes == {"user": 6, "item": 3}
    scipy.save_npz(path, scipy.coo_matrix(([1], ([0], [0])), (2**40, 2**40)))
    with pytest.raises(ValueError, match="gives 1,099,511,627,776 nodes, for only 1 edge"):
        bring(edges=path)


def test_an_npz_file_is_closed(bring, tmp_path):
    def is_open():
        return any(fd.resolve() == path.resolve() for fd in Path("/proc/self/fd").iterdir())

    np.savez(path := tmp_path / "a.npz", x=X, edge_index=EDGES)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ResourceWarning)
        bring(path)
        assert not is_open()
        with pytest.raises(ValueError, match="name one") as _kept_with_its_frames:
            bring(nodes=path)
        assert not is_open()
    assert not [warning for warning in caught if path.name in str(warning.message)]


def test_arrays_are_imported_without_loading_pandas(tmp_path):
    """Arrow loads it to make its first array, which takes longer than a small import."""
    np.savez(tmp_path / "a.npz", x=X)
    code = "import sys, featstore as fs; fs.import_data(sys.argv[1], out=sys.argv[2])"
    code += "; assert 'pandas' not in sys.modules"
    command = [sys.executable, "-c", code, tmp_path / "a.npz", tmp_path / "a.fs"]
    subprocess.run(command, check=True, cwd=ROOT)
