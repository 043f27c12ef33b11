"""The `shoal` command. Each subcommand imports its heavy parts only when it runs."""

import gc
import logging
import sys
from typing import Annotated

import typer

from shoal import __version__
from shoal.cli.batch import batch
from shoal.cli.bench import bench
from shoal.cli.compare import compare
from shoal.cli.convert import convert
from shoal.cli.doctor import doctor
from shoal.cli.eval import evaluate
from shoal.cli.flags import EngineCommand
from shoal.cli.generate import chat, generate
from shoal.cli.serve import serve
from shoal.cli.status import drain, status
from shoal.errors import ShoalError

app = typer.Typer(
    help="Serve large language models on Ray.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # its tables cut off long flags
    pretty_exceptions_enable=False,
)
for command in (serve, status, drain, generate, chat, batch, bench, convert, compare, doctor):
    app.command(cls=None if command in (status, drain, convert) else EngineCommand)(command)
app.command("eval", cls=EngineCommand)(evaluate)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"shoal {__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    gc.set_threshold(10_000)  # at Python's own, collections take a tenth of the imports' time
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("warning: %(message)s"))
    logging.getLogger("shoal").addHandler(handler)
    try:
        app(prog_name="shoal")
    except ShoalError as error:
        sys.exit(f"error: {error}")
