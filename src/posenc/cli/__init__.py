"""The `posenc` command: arguments in, records rendered.

Commands import the library inside their bodies, so that `--help` answers without loading torch.
"""

import signal
import sys
from typing import NoReturn

import typer

from posenc.cli import compare, explain, info, order, plot, pretrained, table
from posenc.cli._output import fail

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def _describe() -> None:
    """Show, compare and extend position encodings."""


for command in (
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
    arguments = sys.argv[1:] if arguments is None else arguments
    # A polite kill unwinds like Ctrl-C, so that partial files are removed.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(app(arguments or ["--help"], prog_name="posenc", standalone_mode=False) or 0)
    except (ValueError, TypeError, OSError, ImportError, MemoryError) as error:
        fail(str(error) or type(error).__name__, 1)
    except Exception as error:
        if hasattr(error, "format_message"):  # a usage error; typer's releases keep that class in different places
            fail(error.format_message(), 2)
        if isinstance(error, RuntimeError) and ("allocate memory" in str(error) or "out of memory" in str(error)):
            fail("there is not enough memory for this; try smaller sizes", 1)
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)
