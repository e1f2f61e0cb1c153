"""Warnings, and the sizes that messages quote."""

import sys
import warnings


class FeatstoreWarning(UserWarning):
    """featstore copied something, or took a slower path than the one asked for."""


def warn(message: str) -> None:
    """Issue a warning that points at the caller's own line, outside this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("featstore."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FeatstoreWarning, stacklevel=level)


def format_size(nbytes: float) -> str:
    """For example ``'1.5 GiB'``."""
    if nbytes < 1024:
        return f"{nbytes:.0f} B"
    for unit in ("KiB", "MiB", "GiB", "TiB"):
        nbytes /= 1024
        if nbytes < 1024 or unit == "TiB":
            break
    return f"{nbytes:,.1f} {unit}"
