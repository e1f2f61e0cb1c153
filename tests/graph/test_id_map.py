import pickle

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import featstore as fs
from featstore.graph import raw_ids
from featstore.graph.id_index import Index

SIGNED, UNSIGNED = st.integers(-(2**63), 2**63 - 1), st.integers(0, 2**64 - 1)


@settings(deadline=None)
@given(
    st.one_of(
        *(st.lists(own, max_size=60) for own in (SIGNED, UNSIGNED, st.text(), st.integers(0, 9)))
    )
)
def test_rows_follow_first_occurrence(raw):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(raw_ids, "_CHUNK", 7)
        ids, distinct = pickle.loads(pickle.dumps(fs.IdMap.fit(raw))), list(dict.fromkeys(raw))
        assert len(ids) == len(distinct)
        assert ids.encode(raw).tolist() == [distinct.index(own) for own in raw]
        assert ids.decode(ids.encode(raw)).tolist() == raw


@settings(deadline=None)
@given(
    st.lists(
        st.lists(
            (SIGNED | UNSIGNED | st.integers(-3, 3)).map(str) | st.text("01-+ a", max_size=3),
            max_size=4,
        )
    )
)
def test_text_is_taken_for_integers_only_where_nothing_is_lost(chunks):
    index, known = Index(), {}
    for chunk in chunks:
        rows = index.add(raw_ids.from_arrow(pa.array(chunk, pa.string())).narrowed())
        assert rows.tolist() == [known.setdefault(own, len(known)) for own in chunk]
    assert [str(index.known.item(row)) for row in range(len(index))] == list(known)


def test_many_ids_on_their_device(device):
    raw = torch.randperm(3_000_000).view(-1, 3) * 2**40 + 1
    ids = fs.IdMap.fit(raw.to(device))
    rows = ids.encode(raw.flip(0).to(device))
    assert rows.device == device and torch.equal(
        rows.cpu().flip(0).flatten(), torch.arange(3_000_000)
    )


def test_columns_of_data_frames():
    pandas, polars = pytest.importorskip("pandas"), pytest.importorskip("polars")
    for raw in ([2**62 + 1, 2**62, 2**62 + 1], ["é", "e", "é"]):
        ids = fs.IdMap.fit(raw)
        columns = pandas.Series(raw), pandas.Series(raw, dtype="category"), polars.Series(raw)
        for column in (*columns, pa.array(raw), np.array(raw), tuple(raw)):
            assert ids.encode(column).tolist() == [0, 1, 0]
        assert ids.encode(raw[1]).item() == 1


def test_unknown_ids():
    ids = fs.IdMap.fit([-1, 5])
    with pytest.raises(KeyError, match="lacks 2 of these ids, first 7 at position 1"):
        ids.encode([5, 7, 8])
    assert ids.encode([2**64 - 1, 5], unknown=-9).tolist() == [-9, 1]
    with pytest.raises(IndexError, match="row 2 at position 0"):
        ids.decode([2])
    with pytest.raises(TypeError, match="has int64 ids, and was given string ones"):
        ids.encode(["5"])


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        ([1.0], "not float"),
        (np.ones(2), "not float64"),
        ([1, "a"], "not int and str"),
        ([True], "not bool"),
        ([-1, 2**63], "do not fit in 64 bits"),
        (pa.array([1, None]), "position 1 is missing"),
    ],
)
def test_bad_ids(raw, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fs.IdMap.fit(raw)
