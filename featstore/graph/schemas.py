"""Checks the dicts and lists that a file or a pickle has given, before any code relies on them.

In a schema, a tuple lists choices, a list has any number of its item, a pattern is a string, and a
function is a test. `int` is a count, and `float` a finite number. Fields that a dict does not name
are ignored, so that later releases can add some.
"""

import re
import reprlib
from typing import Any

TEXT = re.compile(".+", re.DOTALL)


def is_triple(value: Any) -> bool:
    return _fits(value, [TEXT]) and len(value) == 3 and all(_fits(own, TEXT) for own in value)


NODE_TYPE, EDGE_TYPE = (None, TEXT), (None, is_triple)


def _fits(value: Any, schema: Any) -> bool:
    """At this level alone."""
    if isinstance(schema, re.Pattern):
        return isinstance(value, str) and bool(schema.fullmatch(value))
    if isinstance(schema, dict | list):
        return isinstance(value, (list, tuple) if isinstance(schema, list) else dict)
    if schema is int:
        return type(value) is int and 0 <= value < 2**63
    if schema is float:
        return type(value) in (int, float) and abs(value) <= 1.7976931348623157e308
    if isinstance(schema, type):
        return isinstance(value, schema)
    return schema(value) if callable(schema) else type(value) is type(schema) and value == schema


def check(value: Any, schema: Any, where: str = "", sparse: bool = False) -> None:
    """Raise `ValueError`. If `sparse`, a field that may be None may be left out."""
    for chosen in schema if isinstance(schema, tuple) else [schema]:
        if _fits(value, chosen):
            break
    else:
        raise ValueError(f"{where or 'it'} cannot be {reprlib.repr(value)[:60]}")
    for index, item in enumerate(value) if isinstance(chosen, list) else ():
        check(item, chosen[0], f"{where}[{index}]", sparse)
    for name, own in chosen.items() if isinstance(chosen, dict) else ():
        if name in value:
            check(value[name], own, f"{where}.{name}".lstrip("."), sparse)
        elif not (sparse and isinstance(own, tuple) and None in own):
            raise ValueError(f"{where or 'it'} lacks the field {name!r}")
