"""The ``optax-biascorr`` command."""

import argparse
import sys
from collections.abc import Sequence

from . import health
from .directory import Directory
from .errors import DamageError, NewerFormatError
from .formats import Manifest
from .leaves import create_template
from .reader import PrunedError, Reader

_ROW_FORMAT = "{:>10}  {:>10}  {:>10}  {:>10}  {:>10}  {}"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="optax-biascorr")
    inspect_parser = parser.add_subparsers(required=True, dest="command").add_parser(
        "inspect",
        help="list and verify the checkpoints in a directory",
        description="Lists and verifies checkpoints, and modifies nothing. The exit status is 1 "
        "if one cannot be read, and 2 if there are none.",
    )
    inspect_parser.add_argument("directory")
    path = parser.parse_args(argv).directory
    try:
        directory = Directory(path)
        steps = directory.list_steps()
    except OSError as error:
        inspect_parser.error(str(error))
    if not steps:
        inspect_parser.error(
            f"{directory.root} has no checkpoints: no complete one is named biascorr-STEP."
        )

    print(_ROW_FORMAT.format("step", "count", "mu weight", "nu weight", "size", "integrity"))
    exit_status = 0
    for step in steps:
        try:
            manifest = Reader(directory, step).verify_leaves()
        except PrunedError:
            continue
        except (DamageError, NewerFormatError, OSError) as error:
            integrity = "DAMAGED" if isinstance(error, DamageError) else "unknown"
            print(_ROW_FORMAT.format(step, *"----", integrity), flush=True)
            print(error, file=sys.stderr)
            exit_status = 1
        else:
            print(_ROW_FORMAT.format(step, *_format_columns(manifest)), flush=True)
    return exit_status


def _format_columns(manifest: Manifest) -> list[object]:
    factors = ["-" if x is None else f"{x:.6g}" for x in manifest["weights"] or (None, None)]
    byte_count = sum(
        create_template(entry).nbytes for entry in manifest["leaves"] if "stored" in entry
    )
    notes = [f"UNHEALTHY: {problem}" if (problem := health.describe_problem(manifest)) else "ok"]
    notes += [] if manifest["has_optimizer"] else ["no optimizer"]
    notes += [] if manifest["score"] is None else [f"score {manifest['score']:.6g}"]
    return [
        "-" if manifest["count"] is None else manifest["count"],
        *factors,
        f"{byte_count / 1e6:.1f} MB" if byte_count >= 1e5 else f"{byte_count} B",
        ", ".join(notes),
    ]
