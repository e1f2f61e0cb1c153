"""What /proc says of processes and threads."""

from pathlib import Path
from typing import NamedTuple

_EXITING = 0x4


class Task(NamedTuple):
    id: int
    parent: int
    running: bool
    exiting: bool


def find(pattern: str) -> list[Task]:
    """The tasks whose folders under /proc match `pattern`, less those that end meanwhile."""
    found = []
    for folder in Path("/proc").glob(pattern):
        try:
            fields = (folder / "stat").read_text(errors="replace").rpartition(")")[2].split()
        except OSError:
            continue
        exiting = bool(int(fields[6]) & _EXITING)
        found.append(Task(int(folder.name), int(fields[1]), fields[0] == "R", exiting))
    return found
