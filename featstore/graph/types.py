"""Node and edge types. Inside featstore a plain graph is a typed one whose only type is None."""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

NodeType = str | None
EdgeType = tuple[str, str, str] | None
_Value = TypeVar("_Value")


def ends(edge_type: EdgeType) -> tuple[NodeType, NodeType]:
    """The types of its sources and of its targets."""
    return (None, None) if edge_type is None else (edge_type[0], edge_type[2])


def reverse(edge_type: tuple[str, str, str]) -> tuple[str, str, str]:
    source, relation, target = edge_type
    return target, f"rev_{relation}", source


def inward(value: Any) -> dict[Any, Any]:
    """What a user gave, as a dict by type."""
    return dict(value) if isinstance(value, Mapping) else {None: value}


def outward(by_type: Mapping[Any, _Value]) -> Any:
    """What a user is given: the bare value for a plain graph."""
    return by_type[None] if None in by_type else dict(by_type)


def of(kind: NodeType | EdgeType) -> str:
    """Words that add the type, if there is one, to a message."""
    return "" if kind is None else f" of {kind!r}"


def matched(value: Any, known: Collection[Any], what: str) -> dict[Any, Any]:
    """As `inward`, with every type one of the `known`."""
    if None in known and isinstance(value, Mapping):
        raise TypeError(f"the graph has no types, so {what} cannot be a dict")
    if None not in known and not isinstance(value, Mapping):
        raise TypeError(
            f"the graph is typed, so {what} must be a dict with keys from {list(known)}"
        )
    by_type = inward(value)
    for kind in by_type:
        if kind not in known:
            raise ValueError(f"the type {kind!r} in {what} is none of the graph's: {list(known)}")
    return by_type
