"""The `posenc` command: arguments in, records rendered.

Commands import the library inside their bodies, so that `--help` answers without loading torch.
"""

import signal
import sys
from typing import Annotated, Any, NoReturn

import typer

import posenc
from posenc.cli import compare, explain, explore, info, order, plot, pretrained, table
from posenc.cli._arguments import with_flags
from posenc.cli._output import fail, say

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.callback(invoke_without_command=True)
def _describe(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Show, compare and extend position encodings."""
    if version:
        say(f"posenc {posenc.__version__}")
        raise typer.Exit


for command in (
    explore.explore,
    explain.explain,
    order.order,
    plot.plot,
    table.table,
    compare.compare,
    pretrained.inspect,
    pretrained.evaluate,
    pretrained.extend,
    info.info,
):
    app.command()(command)


def main(arguments: list[str] | None = None) -> NoReturn:
    """Run a command. Whatever the user can put right ends in one line on standard error and a non-zero exit."""
    arguments = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if sys.stdout is None:
        fail("standard output is closed; to discard it, redirect it to /dev/null", 1)
    # A polite kill or a closed terminal unwinds like Ctrl-C, so that partial files are removed. nohup is respected.
    stops = [s for s in signal.Signals if s.name in ("SIGTERM", "SIGHUP") and signal.getsignal(s) != signal.SIG_IGN]
    handlers = {stop: signal.signal(stop, signal.default_int_handler) for stop in stops}
    try:
        sys.exit(app(arguments, prog_name="posenc", standalone_mode=False) or 0)
    except (ValueError, TypeError, OSError, ImportError, MemoryError) as error:
        group: Any = typer.main.get_command(app)
        fail(with_flags(str(error) or type(error).__name__, group.commands.get(arguments[0], group), arguments), 1)
    except Exception as error:
        if hasattr(error, "format_message"):  # a usage error; typer's releases keep that class in different places
            fail(error.format_message(), 2)
        if isinstance(error, RuntimeError) and ("allocate memory" in str(error) or "out of memory" in str(error)):
            fail("there is not enough memory for this; try smaller sizes", 1)
        raise
    finally:
        for stop, handler in handlers.items():
            signal.signal(stop, handler)
