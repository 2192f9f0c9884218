"""How long work tells its caller where it has got to."""

from collections.abc import Callable

#: Called as `report(task, done, total)`.
ProgressCallback = Callable[[str, int, int], None]


def silent(task: str, done: int, total: int) -> None:
    """The `report` of a caller who gives none."""
