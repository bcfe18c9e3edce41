"""The program. Each command imports what it needs only when it runs, so that `--help` is quick."""

import io
import os
import signal
import sys
from typing import Annotated

import typer
from typer import Option

import ibunet
from ibunet.cli import interop, scoring, training, using
from ibunet.cli.console import say

app = typer.Typer(
    help="Segment 3D scans (MR, CT, PET) from a handful of labelled ones, with IB-nnU-Net.",
    epilog="Research software, not a medical device.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for panel, commands in {
    "Train": (training.demo, training.download, training.check, training.plan, training.train),
    "Use": (using.predict, using.convert, using.explain),
    "Score": (scoring.evaluate, scoring.compare, scoring.study),
    "Other tools": (interop.import_nnunet, interop.nnunet_trainer, interop.export),
}.items():
    for command in commands:
        app.command(rich_help_panel=panel)(command)


def _version(asked: bool) -> None:
    if asked:
        say(f"ibunet {ibunet.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    """Options that stand before any command."""


def main() -> None:
    """The entry point."""
    # Huge pages spare PyTorch most of the page faults of its large tensors on Linux.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # tidies up on the way
    if isinstance(sys.stdout, io.TextIOWrapper):  # a narrow locale must not lose a finished result
        sys.stdout.reconfigure(errors="replace")
    app(prog_name="ibunet")
