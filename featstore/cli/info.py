"""Tell what a store holds."""

import argparse
import json
from pathlib import Path

from featstore.store import opening, summary


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("store", type=Path, metavar="STORE", help="its folder")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    found = summary.of(opening.open(args.store), args.store)
    print(json.dumps(found, indent=1) if args.json else summary.text(found))
    return 0
