"""Read all of a store, and name whatever is damaged."""

import argparse
from pathlib import Path

from tqdm import tqdm

from featstore.store import opening


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("store", type=Path, metavar="STORE", help="its folder")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    with tqdm(unit="B", unit_scale=True, leave=False, delay=1, disable=None) as bar:
        count, problems = opening.verify(args.store, bar.update)
    if problems:
        raise ValueError("\nfeatstore: ".join(problems))
    print(f"{args.store} is whole: its manifest and its {count} arrays match their checksums")
    return 0
