"""The output folder: whose it is, what is kept there during a run, and what is left at the end."""

import dataclasses
import json
import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from posenc import _files
from posenc.lab.comparison.records import Comparison

Checkpoint = tuple[dict[str, Tensor], dict[str, Any]]
_ELSEWHERE = "choose another folder for output="


class Folder(ExitStack):
    """Each file is replaced whole, and the order of the writes lets a kill fall between any two of them.

    From `claim` until the end of the `with` block, no other process can claim it.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self.results, self.page = path / "results.json", path / "report.html"
        # The finished runs, in the format of the results; and the run in training.
        self.progress, self.checkpoint = path / "progress.json", path / "checkpoint.safetensors"

    def check(self, sources: Sequence[str | Path]) -> Path:
        """Fail if the folder cannot be written. Return it, or the nearest above it that exists."""
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if os.path.lexists(path))
        if not nearest.is_dir():
            raise NotADirectoryError(f"{nearest} is not a folder; {_ELSEWHERE}")
        if not os.access(nearest, os.W_OK):
            raise PermissionError(f"the folder {nearest} is not writable; {_ELSEWHERE}")
        for source in sources:
            if os.path.isdir(source) and self.path.resolve().is_relative_to(Path(source).resolve()):
                raise ValueError(f"{self.path} is inside {source}, so its files would be read as text; {_ELSEWHERE}")
        self._held()
        return nearest

    def claim(self, plan: Comparison) -> Comparison:
        """What the folder already holds of this comparison, which may be nothing or all of it."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self.enter_context(_files.locked(self.path / ".posenc.lock"))
        except TimeoutError:
            raise FileExistsError(f"{self.path} is in use by a run that is still going; {_ELSEWHERE}") from None
        found = self._held()
        if found is None:
            self.record(plan)
            return plan
        if differences := _differences(found, plan):
            raise FileExistsError(f"{self.path} holds another run ({'; '.join(differences)}); {_ELSEWHERE}")
        return found

    def record(self, comparison: Comparison) -> None:
        _write(self.progress, comparison.to_json(), overwrite=True)

    def save_checkpoint(self, tensors: dict[str, Tensor], notes: dict[str, Any]) -> None:
        copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
        with _files.atomic(self.checkpoint, overwrite=True) as partial:
            partial.write_bytes(save(copies, {"notes": json.dumps(notes)}))

    def load_checkpoint(self, scheme: str, seed: int) -> Checkpoint | None:
        if self._checkpoint_run() != (scheme, seed):  # there is none, or its run has since finished
            return None
        with safe_open(self.checkpoint, "pt") as file:
            names = file.keys()
            return {name: file.get_tensor(name).clone() for name in names}, json.loads(file.metadata()["notes"])

    def finish(self, comparison: Comparison, page: str) -> None:
        for path, text in ((self.results, comparison.to_json()), (self.page, page)):
            if not os.path.lexists(path):
                _write(path, text)
        if self._is_progress_of(comparison):
            if self._checkpoint_run() is not None:
                self.checkpoint.unlink()
            self.progress.unlink()

    def _held(self) -> Comparison | None:
        """The comparison that is here, if any. A user's own file where a run would write is refused."""
        if os.path.lexists(self.results):
            return _load(self.results)
        found = _load(self.progress) if os.path.lexists(self.progress) else None
        has_checkpoint = found is not None and self._checkpoint_run() is not None
        for path in [self.page] if has_checkpoint else [self.page, self.checkpoint]:
            if os.path.lexists(path):
                raise FileExistsError(f"{path} already exists and is not from this run; move it, or {_ELSEWHERE}")
        return found if found is not None and (found.runs or has_checkpoint) else None

    def _is_progress_of(self, comparison: Comparison) -> bool:
        try:
            found = Comparison.load(self.progress) if self.progress.is_file() else None
        except ValueError:
            return False
        return found is not None and not found.scores and not _differences(found, comparison)

    def _checkpoint_run(self) -> tuple[str, int] | None:
        """The scheme and seed of the checkpoint, if `save_checkpoint` wrote it."""
        if not self.checkpoint.is_file():
            return None
        try:
            with safe_open(self.checkpoint, "pt") as file:
                notes = json.loads(file.metadata()["notes"])
            return notes["scheme"], notes["seed"]
        except (SafetensorError, KeyError, TypeError, ValueError):
            return None


def _load(path: Path) -> Comparison:
    try:
        return Comparison.load(path)
    except ValueError as error:
        raise FileExistsError(f"{error}; {_ELSEWHERE}") from None


def _write(path: Path, text: str, *, overwrite: bool = False) -> None:
    with _files.atomic(path, overwrite=overwrite) as partial:
        partial.write_bytes(text.encode(errors="backslashreplace"))  # a file's name need not be Unicode


def _differences(found: Comparison, plan: Comparison) -> list[str]:
    there, here = (
        dataclasses.asdict(one.settings) | {"schemes": ",".join(scheme.name for scheme in one.schemes)}
        for one in (found, plan)
    )
    differences = [f"{name} {there[name]}, not {here[name]}" for name in here if there[name] != here[name]]
    if found.text.sha256 != plan.text.sha256:
        differences.append("a different text")
    return differences or [
        f"{new.name} had other code, options or initial weights"
        for old, new in zip(found.schemes, plan.schemes, strict=True)
        if (old.description, old.parameters) != (new.description, new.parameters)
        or math.dist(old.fingerprint, new.fingerprint) > 1e-4  # processors round differently
    ]
