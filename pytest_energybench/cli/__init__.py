"""The `energybench` command. Each subcommand imports what it needs, so that none pays for another."""

from __future__ import annotations

import argparse
import io
import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.options import Options
from pytest_energybench.reports.text import printable

BAD_INPUT = 2
_INTERRUPTED, _BROKEN_PIPE = 130, 141  # as a shell reports them
_RUN = "a file, or a run's number or name in the storage"
_STORAGE = "The folder of saved runs. Default: %(default)s."
_FORMS = "Write a report, whose suffix picks the form: .md, .html, .csv, .txt, .json or .bmf.json. Repeatable."


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. Returns 0 on success, 1 if a gate or a check fails, and 2 for bad input."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # µ and ± on a terminal that has only ASCII
    try:
        options = _parser().parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        status: int = options.run(options)
        sys.stdout.flush()
    except EnergybenchError as error:
        print("energybench: error:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        return BAD_INPUT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains as it exits
        return _BROKEN_PIPE
    except KeyboardInterrupt:
        return _INTERRUPTED
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="energybench", description="To measure, run `pytest --energybench`.")
    parser.add_argument("--version", action="version", version=version("pytest-energybench"))
    commands = parser.add_subparsers(required=True, title="commands", metavar="COMMAND")

    def command(name: str, run: Callable[[argparse.Namespace], int], text: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=text, description=text)
        added.set_defaults(run=run)
        return added

    compare = command("compare", _compare, "Show one saved run against another, and gate it.")
    compare.add_argument("baseline", metavar="A", help=f"The baseline: {_RUN}.")
    compare.add_argument("current", metavar="B", help="The run to judge.")
    repeated: dict[str, Any] = {"action": "append", "default": []}
    fail = ("--compare-fail", "--energybench-compare-fail", "--benchmark-compare-fail")
    _add(compare, "--fail", *fail, **repeated, metavar="METRIC:5%", help="Fail if METRIC regressed. Repeatable.")
    _add(compare, "--budget", **repeated, metavar="METRIC:0.2J", help="Fail if METRIC is above this. Repeatable.")
    _add(compare, "--accept", **repeated, metavar="GLOB", help="Let these tests change. Repeatable.")
    _add(compare, "--strict", action="store_true", help="Fail on an inconclusive verdict or a warning too.")
    _add(compare, "--other-card", action="store_true", help="Allow a baseline from another card of the same model.")

    report = command("report", _report, "Show a saved run, or write it as a report.")
    report.add_argument("runs", nargs="*", metavar="RUN", help=f"Oldest first, each {_RUN}. Default: the newest.")
    for reader in (compare, report):
        _add(reader, "--report -o", "--output", **repeated, metavar="FILE", help=_FORMS)
        reader.add_argument("-v", "--verbose", action="store_true", help="Show every test, figure and note.")
        _add(reader, "--price", metavar="0.15", help="The price of a kWh. Default: the run's own, if any.")
        _add(reader, "--co2", metavar="400", help="The grams of CO2 for a kWh. Default: the run's own, if any.")

    history = command("history", _history, "Show each test over the saved runs, with its steps and its drift.")
    history.add_argument("tests", nargs="*", metavar="GLOB", help="Tests, by id, name or file. Default: all.")
    history.add_argument("--metric", help="Default: energy, or energy_per_token for a model.")
    history.add_argument(
        "--threshold", metavar="5%", help="The rise that counts as drift. Default: the gate's, or 5%%."
    )
    history.add_argument("--runs", type=int, metavar="N", help="How many of each test's runs to read. Default: 50.")
    history.add_argument("--all-branches", action="store_true", help="Also the runs that HEAD does not descend from.")
    for reader in (compare, report, history):
        _add(reader, "--storage", "--benchmark-storage", default=".benchmarks", metavar="DIR", help=_STORAGE)

    bisect = command("bisect", _bisect, "Find the commit at which a test regressed, by paired comparisons.")
    bisect.add_argument("span", metavar="GOOD..BAD", help="A revision from before the regression, and one from after.")
    bisect.add_argument("arguments", nargs=argparse.REMAINDER, metavar="-- ...", help="pytest's, such as the test.")

    doctor = command("doctor", _doctor, "Test this machine's energy sensors, and say what they can measure.")
    _add(doctor, "--gpus", default="", metavar="0,1", help="The GPUs to test, by NVML index or UUID.")
    _add(doctor, "--meter", metavar="NAME", help="The GPU back end. Default: the first that finds a GPU.")
    doctor.add_argument("--save", type=Path, metavar="FILE", help="Save the sensors' readings.")
    doctor.add_argument("--replay", type=Path, metavar="FILE", help="Judge saved readings instead. Needs no GPU.")
    load = "A function that keeps the GPU busy for the given seconds, and waits for it."
    doctor.add_argument("--load", metavar="MODULE:FUNCTION", help=load)

    init = command("init", _init, "Write a small working example. No file is overwritten.")
    init.add_argument("folder", nargs="?", type=Path, default=Path(), help="Your repository. Default: this folder.")

    schema = command("schema", _schema, "Print a file format's JSON Schema for editors, or write them all.")
    schema.add_argument("format", nargs="?", help="Such as config or dataset. Without it, the formats are listed.")
    schema.add_argument("-o", "--output", type=Path, metavar="DIR", help="Write FORMAT.schema.json files here.")
    return parser


def _add(parser: argparse.ArgumentParser, flags: str, *unlisted: str, **settings: Any) -> None:
    """Add an option. The plugin's spelling of the flag works too, as do `unlisted`, without crowding the help."""
    listed = parser.add_argument(*flags.split(), **settings)
    spellings = [listed.option_strings[0].replace("--", "--energybench-"), *unlisted]
    settings |= {"dest": listed.dest, "help": argparse.SUPPRESS}
    parser.add_argument(*spellings, **settings)


def _storage(options: argparse.Namespace) -> Path:
    return Path(options.storage.removeprefix("file://"))  # as pytest-benchmark writes it


def _compare(options: argparse.Namespace) -> int:
    from pytest_energybench.cli.runs import compare

    given = {
        name: getattr(options, name) for name in ("budget", "accept", "strict", "other_card", "report", "price", "co2")
    }
    parsed = Options.parse(given | {"compare_fail": options.fail})
    return compare(
        options.baseline,
        options.current,
        _storage(options),
        parsed.policy,
        parsed.report,
        parsed.factors,
        options.verbose,
    )


def _report(options: argparse.Namespace) -> int:
    from pytest_energybench.cli.runs import report

    parsed = Options.parse({name: getattr(options, name) for name in ("report", "price", "co2")})
    return report(options.runs, _storage(options), parsed.report, parsed.factors, options.verbose)


def _history(options: argparse.Namespace) -> int:
    from pytest_energybench.cli.runs import history

    return history(
        options.tests, _storage(options), options.metric, options.threshold, options.all_branches, options.runs
    )


def _bisect(options: argparse.Namespace) -> int:
    from pytest_energybench.cli.bisect import bisect

    return bisect(options.span, options.arguments[options.arguments[:1] == ["--"] :])


def _doctor(options: argparse.Namespace) -> int:
    from pytest_energybench.cli.doctor import doctor, gemm_load

    own = _load_function(options.load) if options.load else None
    parsed = Options.parse({"meter": options.meter, "gpus": options.gpus})
    if not parsed.meter_choice.allows_gpus:
        raise EnergybenchError(f"--meter={parsed.meter}: the doctor tests GPUs. Name a GPU's back end, such as nvml.")
    return doctor(parsed.meter, parsed.gpus, options.save, options.replay, (lambda _: own) if own else gemm_load, print)


def _load_function(name: str) -> Callable[[float], None]:
    if "" not in sys.path:
        sys.path.insert(0, "")  # a console script does not look in the current folder
    way_out = "Write MODULE:FUNCTION, as in my_load:keep_busy."
    try:
        found: Callable[[float], None] = pkgutil.resolve_name(name)
    except Exception as error:
        raise EnergybenchError(f"--load={name}: {type(error).__name__}: {error}. {way_out}") from None
    if not callable(found):
        raise EnergybenchError(f"--load={name}: that is not a function. {way_out}")
    return found


def _init(options: argparse.Namespace) -> int:
    from pytest_energybench.cli.init import write_example

    return write_example(options.folder)


def _schema(options: argparse.Namespace) -> int:
    from pytest_energybench.cli.schema import show_or_write

    return show_or_write(options.format, options.output)
