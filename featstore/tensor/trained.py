"""Which memory this process's embeddings train, and so loaders must not read ahead."""

import weakref
from typing import Any

from featstore.tensor.table import Table

tables: weakref.WeakKeyDictionary[Any, Table] = weakref.WeakKeyDictionary()  # by embedding


def overlap(one: Table, other: Table) -> bool:
    if one._region is None or other._region is None:
        return False
    first, second = one._region.address + one.offset, other._region.address + other.offset
    return max(first, second) < min(first + one.nbytes, second + other.nbytes)


def includes(table: Table) -> bool:
    return any(overlap(table, other) for other in list(tables.values()))
