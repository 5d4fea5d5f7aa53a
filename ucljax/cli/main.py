"""Arguments and exit statuses. Nothing slow is imported before a command needs it."""

import argparse
import importlib
import signal
import sys
from collections.abc import Sequence
from types import FrameType

import ucljax

_RUN_HELP = "Options marked * take comma lists and ranges (4,8 or 2..32), which span a grid."


def _add_study_options(parser: argparse.ArgumentParser) -> None:
    from ucljax.sweeps.study import Axes, Study

    groups = {name: parser.add_argument_group(name) for name in ("model", "agent", "run", "output")}
    for name, field in Study.model_fields.items():
        if field.title:
            groups[field.title].add_argument(
                "--" + name.replace("_", "-"),
                action="append" if name == "set" else "store",
                default=argparse.SUPPRESS,
                metavar="X*" if name in Axes.model_fields else "X",
                help=field.description,
            )
    flags = {"json": "one line of JSON per cell", "dry-run": "show the size and time, then stop"}
    for name, description in flags.items():
        groups["output"].add_argument(f"--{name}", action="store_true", help=description)


def _parser(arguments: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ucljax", description="Simulate UPAC-UCLK on discounted linear kernel MDPs."
    )
    parser.add_argument("--version", action="version", version=ucljax.__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    run = commands.add_parser(
        "run",
        help="run a study",
        usage="%(prog)s SOURCE [options]",
        epilog=_RUN_HELP,
        allow_abbrev=False,
    )
    run.add_argument(
        "source", metavar="SOURCE", help="mixture, hard, module:function or STUDY.toml"
    )
    if "run" in arguments:
        _add_study_options(run)

    export = commands.add_parser("export", help="write stored results as a tidy CSV file")
    export.add_argument("results", help="a folder written by --out")
    export.add_argument("csv", help="the file to write")
    export.add_argument("--last", action="store_true", help="only the last round")
    return parser


def _interrupt(number: int, frame: FrameType | None) -> None:
    raise KeyboardInterrupt(number)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. Status 2 means bad input, and 1 a failure on the way."""
    arguments = sys.argv[1:] if arguments is None else arguments
    options = vars(_parser(arguments).parse_args(arguments))
    command = options.pop("command")
    previous = signal.signal(signal.SIGTERM, _interrupt)
    try:
        return int(importlib.import_module(f"ucljax.cli.{command}").command(**options))
    except (ValueError, OSError) as error:
        print(f"ucljax: {error}", file=sys.stderr)
        return 2 if isinstance(error, ValueError) else 1
    except KeyboardInterrupt as interrupt:
        print("ucljax: stopped. With --out, the same command goes on from here.", file=sys.stderr)
        return 128 + int(interrupt.args[0] if interrupt.args else signal.SIGINT)
    finally:
        signal.signal(signal.SIGTERM, previous)
