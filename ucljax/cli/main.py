"""Arguments and exit statuses. Nothing slow is imported before a command needs it."""

import argparse
import atexit
import gc
import importlib
import re
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from types import FrameType

import ucljax
from ucljax.cli.context import mended_cache, tolerate_any_encoding

_SOURCES = (
    "mixture, hard, gridworld, bitstrings, riverswim, sixarms, "
    "MODEL.npz, .mat or .csv, gym:ID, module:function"
)
_MODEL_OPTIONS = "states actions d gamma separation misspecification support bits sources particles"
_RUN_HELP = "Options marked * take comma lists and ranges (4,8 or 2..32), which span a grid."


def _add_study_options(parser: argparse.ArgumentParser) -> None:
    from ucljax.sweeps.describing.study import Axes, Study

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
    flags = {
        "json": "one line of JSON per cell",
        "dry-run": "show the size and time, then stop",
        "report": "write a report into --out (results-SOURCE) after the run",
    }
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
    run.add_argument("source", metavar="SOURCE", help=f"{_SOURCES} or STUDY.toml")
    if "run" in arguments:
        _add_study_options(run)

    check = commands.add_parser("check", help="check a model, and print its sizes and values")
    check.add_argument("source", metavar="SOURCE", help=_SOURCES)
    for name in _MODEL_OPTIONS.split():
        check.add_argument(f"--{name}", default=argparse.SUPPRESS)
    check.add_argument("--set", action="append", default=[], metavar="NAME=VALUE")
    check.add_argument("--json", action="store_true", help="print JSON")

    report = commands.add_parser("report", help="write a page, figures and statistics")
    report.add_argument("results", metavar="RESULTS", help="a folder written by --out, or its .nc")
    report.add_argument("--out", metavar="FOLDER", help="where to write (RESULTS/report)")
    report.add_argument(
        "--epsilon",
        type=float,
        metavar="X",
        help="the measured epsilon to count mistakes at (the smallest that can best be fitted)",
    )
    report.add_argument(
        "--rename", action="append", default=[], metavar="AGENT=NAME", help="another name for one"
    )
    report.add_argument("--json", action="store_true", help="print the statistics as JSON")

    export = commands.add_parser("export", help="write stored results as a tidy CSV file")
    export.add_argument("results", help="a folder written by --out")
    export.add_argument("csv", help="the file to write")
    export.add_argument("--last", action="store_true", help="only the last round")
    return parser


def _interrupt(number: int, frame: FrameType | None) -> None:
    raise KeyboardInterrupt(number)


def _show_once() -> Callable[..., None]:
    shown: dict[str, Warning] = {}

    def show(message: Warning, *where: object) -> None:
        if not mended_cache(str(message)) and shown.setdefault(str(message), message) is message:
            print(f"ucljax: note: {message}", file=sys.stderr)

    return show


def _is_the_users(error: BaseException, arguments: Sequence[str]) -> bool:
    """Whether an exception arose in the user's own code, and is no refusal."""
    from ucljax.sweeps.describing.fingerprints import is_library_file

    named = {*re.findall(r"(\w+)[\w.]*:", " ".join(arguments))} - {"ucljax"}
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        file = frame.f_globals.get("__file__")
        if package == "ucljax" or frame.f_code.co_name == "check":  # an agent's own refusal
            break
        if package in named or (file and not is_library_file(file)):
            return True
    return False


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. Status 2 means bad input, and 1 a failure on the way."""
    arguments = sys.argv[1:] if arguments is None else arguments
    gc.set_threshold(10**6)  # imports and tracing make many objects, and little garbage
    options = vars(_parser(arguments).parse_args(arguments))
    command = options.pop("command")
    tolerate_any_encoding()
    atexit.register(gc.freeze)  # or a last collection of garbage takes 0.4 s
    previous = signal.signal(signal.SIGTERM, _interrupt)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_once()
            return int(importlib.import_module(f"ucljax.cli.{command}").command(**options))
    except (ValueError, MemoryError, OSError) as error:
        if _is_the_users(error, arguments):
            raise
        print(f"ucljax: {error}", file=sys.stderr)
        return 1 if isinstance(error, OSError) else 2
    except KeyboardInterrupt as interrupt:
        print("ucljax: stopped. With --out, the same command goes on from here.", file=sys.stderr)
        return 128 + int(interrupt.args[0] if interrupt.args else signal.SIGINT)
    finally:
        signal.signal(signal.SIGTERM, previous)
