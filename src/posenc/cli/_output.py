"""Everything that the commands print. Users' text is never read as markup or as terminal escapes."""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from posenc._progress import ProgressCallback
from posenc._text import escaped


def plain(text: object) -> Text:
    """What the terminal cannot encode is shown as escapes too."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return Text(escaped(text).encode(encoding, "backslashreplace").decode(encoding))


def say(text: object = "") -> None:
    _print(plain(text).plain)


def fail(message: str, status: int) -> NoReturn:
    Console(stderr=True).print(plain("posenc: " + re.sub(r"\s*\n\s*", " ", message.strip())), soft_wrap=True)
    sys.exit(status)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        table.add_column(plain(header), overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row))
    # A file or a pipe has no width to fold to.
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as drawn:
        console.print(table)
    _print(re.sub(r" +$", "", drawn.get(), flags=re.MULTILINE).removesuffix("\n"))


def print_json(record: Any) -> None:
    from pydantic_core import to_jsonable_python

    _print(json.dumps(to_jsonable_python(record, inf_nan_mode="null", fallback=str), indent=2))


@contextmanager
def progress() -> Iterator[ProgressCallback]:
    """Yield a `report(task, done, total)` that draws a bar with the time left, where standard error is a terminal."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bars:
        tasks: dict[str, Any] = {}

        def report(task: str, done: int, total: int) -> None:
            if task not in tasks:
                tasks[task] = bars.add_task(plain(task).plain, total=total, completed=done)
            bars.update(tasks[task], completed=done, total=total, visible=done < total)

        yield report


def _print(text: str) -> None:
    try:
        print(text, flush=True)
    except OSError as error:
        sys.stdout = None  # or Python would try again at exit, and report that too
        raise OSError(f"cannot write to standard output: {error.strerror}") from error
