"""Turn a dataset, or lists of nodes and edges, into a store."""

import argparse
from typing import Any

from featstore.importers.api import import_data
from featstore.tensor.table import STORED_DTYPES

_EITHER = argparse.BooleanOptionalAction
_OFF: Any = {"action": "store_const", "const": False}


def _names(text: str) -> list[str]:
    return [name for name in text.split(",") if name.strip()]


def _pair(mark: str, shape: str) -> Any:
    def read(text: str) -> tuple[str, str]:
        first, _, second = text.partition(mark)
        if not first or not second:
            raise argparse.ArgumentTypeError(f"needs {shape}, not {text!r}")
        return first, second

    return {"type": read, "metavar": shape}


def _fill(text: str) -> tuple[str | None, float | str]:
    column, _, value = text.rpartition("=")
    try:
        return column or None, value if value == "mean" else float(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"needs a number or mean, not {value!r}") from None


def configure(parser: argparse.ArgumentParser) -> None:
    columns: Any = {"type": _names, "action": "extend", "metavar": "COLUMNS"}
    parser.usage = (
        "%(prog)s SOURCE -o OUT [options]\n"
        "       %(prog)s --nodes FILE --edges FILE -o OUT [options]"
    )
    add = parser.add_argument
    layouts = "OGB, MAG240M, IGB, GraphBolt, PyG, torch, npz or safetensors"
    add("source", nargs="?", metavar="SOURCE", help=f"a dataset's folder or file: {layouts}")
    add("-o", "--out", required=True, help="the store's folder: new, empty, or a store to replace")
    add("--undirected", action=_EITHER, help="add reverse edges; default: where OGB's reader does")
    add("--storage", choices=list(STORED_DTYPES), help="keep features compact")
    add("--split", help="a column of train, valid and test; or which of a dataset's splits")
    add("--memory", metavar="SIZE", help="for buffers and indexes; default: 1GiB")
    add("--trust-pickle", action="store_true", help="let torch files run the code that they name")
    add("-q", "--quiet", action="store_true", help="show no progress and no report")

    add = parser.add_argument_group(
        "lists",
        "A FILE is CSV, TSV or SNAP text (also compressed), Parquet, a folder or quoted pattern of "
        "those, .npy, FILE:NAME in npz, safetensors or torch files, or WholeGraph's parts.",
    ).add_argument
    add("--nodes", metavar="FILE", help="a row for each node")
    add("--edges", metavar="FILE", help="a row for each edge")
    add("--table", action="append", dest="tables", help="another table", **_pair("=", "NAME=FILE"))
    add("--id", metavar="COLUMN", help="default: the column id, or the first if it is distinct")
    add("--no-id", dest="id", help="number the nodes by row", **_OFF)
    add("--label", metavar="COLUMN", help="default: the column label, class, y or target")
    add("--no-label", dest="label", help="take no column for labels", **_OFF)
    add("--no-split", dest="split", help="take no column for the split", **_OFF)
    add("--ends", help="default: by name, or the first two", **_pair(",", "SOURCE,DESTINATION"))
    add("--edge-features", help="to keep as edge_feat", **columns)
    add("--like", metavar="OLD", help="keep this store's rows, transforms and options")
    add("--drop-duplicates", action="store_true", help="keep the first row of each id")
    add("--drop-unknown", action="store_true", help="leave out edges to nodes that are not listed")
    add("--raw", metavar="TYPE:WIDTH", help="of files with no header, as float32:128")

    add = parser.add_argument_group("features", "COLUMNS are names between commas.").add_argument
    add("--features", help="default: all columns of numbers, but for ids", **columns)
    add("--fill", type=_fill, action="append", metavar="[COLUMN=]VALUE", help="a number, or mean")
    add("--log", help="take sign(x) log(1 + |x|); all for every feature", **columns)
    add("--standardize", help="to mean 0 and variance 1; or all", **columns)
    add("--categorical", help="encode in the table categories; 0 is rare or unseen", **columns)
    add("--min-count", type=int, metavar="N", help="a category with fewer rows is rare")
    add("--count", help="add the feature COLUMN_count: the size of a row's category", **columns)
    add("--sum", action="append", help="add BY_COLUMN_sum likewise", **_pair(":", "COLUMN:BY"))

    add = parser.add_argument_group("text", "By default each file shows these itself.").add_argument
    add("--separator", metavar="MARK", help="one character, tab or space")
    add("--header", action=_EITHER, help="whether the first row has the columns' names")
    add("--decimal", choices=[".", ","], metavar="MARK", help="a point or a comma")
    add("--encoding", help="default: UTF-8, or what a byte-order mark says")
    add("--comments", action=_EITHER, help="whether lines that start with # or %% are comments")
    add("--no-quotes", dest="quotes", action="store_false", help="quotes are plain text")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    options = {name: own for name, own in vars(args).items() if own is not None}
    del options["run"]
    if len(dict(args.tables or ())) < len(args.tables or ()):
        raise ValueError("two tables have one name")
    for name in options.keys() & {"tables", "fill"}:
        options[name] = dict(options[name])
    options |= {name: True for name in ("log", "standardize") if options.get(name) == ["all"]}
    import_data(**options)
    return 0
