"""The ``featstore`` command."""

import argparse
import importlib.metadata
import os
import sys
from collections.abc import Sequence

from featstore.cli import demo, doctor, importing, info, verify
from featstore.distributed.launch import WorkerError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="featstore", description="A multi-GPU feature store for graph neural networks."
    )
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    modules = {"demo": demo, "doctor": doctor, "import": importing, "info": info, "verify": verify}
    for name, module in modules.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.configure(command)
    args = parser.parse_args(argv)
    if args.version:
        print(f"featstore {importlib.metadata.version('featstore')}")
        return 0
    if "run" not in args:
        parser.error("choose a command")
    try:
        return int(args.run(args))
    except BrokenPipeError:  # as into `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (
        OSError,
        ValueError,
        TypeError,
        IndexError,
        MemoryError,
        NotImplementedError,
        WorkerError,
    ) as error:
        print(f"featstore: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
