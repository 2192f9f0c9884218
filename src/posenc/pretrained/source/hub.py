"""One commit of a model on the Hugging Face hub: its list of files, whole files, and single tensors."""

import io
import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import torch
from torch import Tensor

from posenc import _extras, _files
from posenc._progress import ProgressCallback
from posenc.pretrained.source import hub_errors

NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_TIMEOUT = 20  # seconds
_BRIEFLY = 1  # seconds, the longest wait for the hub where its cache may serve instead
_FLOATS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}
_LONGEST_HEADER = 100_000_000  # bytes, by the safetensors format
Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Access:
    """As in transformers' `from_pretrained`. None leaves each to huggingface_hub's own settings."""

    token: str | bool | None = field(default=None, repr=False)
    cache_dir: str | Path | None = None


@dataclass(frozen=True)
class _Stored:
    """Where a tensor lies in its file."""

    dtype: str
    shape: list[int]
    start: int
    size: int


class Repository:
    """Files are named from `subfolder`, and all come from the commit that `revision` stood for at the start."""

    def __init__(
        self, name: str, revision: str | None, subfolder: str, report: ProgressCallback, access: Access
    ) -> None:
        _extras.require("huggingface_hub")
        from huggingface_hub import model_info

        self.name, self._revision, self._report, self._access = name, revision, report, access
        self._prefix = f"{subfolder}/" if subfolder else ""
        self.files: list[str] = []
        self._headers: dict[str, dict[str, _Stored]] = {}
        #: Where the hub does not answer: the folder in its cache to read instead, and why.
        self.cached_folder: Path | None = None
        self.failure: OSError | None = None
        config = self._in_cache("config.json", revision)
        listing = partial(model_info, name, revision=revision, timeout=_TIMEOUT, token=access.token)
        try:  # list_repo_files would retry for half a minute where there is no network
            info = hub_errors.asked(listing, name, revision, None, _BRIEFLY if config else hub_errors.LONGEST_WAIT)
        except OSError as error:
            if config is None:
                raise
            self.cached_folder, self.failure = config.parent, error
            self.commit = self._snapshot(config, "config.json").name
            return
        if not info.sha:
            raise ConnectionError(f"the hub names no commit for {name}; check HF_ENDPOINT, or name a folder")
        self.commit = info.sha
        paths = (file.rfilename for file in info.siblings or ())
        self.files = [path.removeprefix(self._prefix) for path in paths if path.startswith(self._prefix)]

    def download(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download

        def request() -> str:
            return hf_hub_download(
                self.name, self._prefix + file, revision=self.commit, token=self._access.token,
                cache_dir=self._access.cache_dir, tqdm_class=_progress(f"downloading {file}", self._report),
            )  # fmt: skip

        path = Path(self._ask(request, file))
        self._record_commit(self._snapshot(path, file))
        return path

    def is_downloaded(self, file: str) -> bool:
        return self._in_cache(file, self.commit) is not None

    def tensors_in(self, file: str) -> dict[str, _Stored]:
        """From the header of a safetensors file: its length in 8 bytes, and then JSON."""
        if file in self._headers:
            return self._headers[file]
        length = int.from_bytes(self._read(file, 0, 8), "little")
        if not 0 < length <= _LONGEST_HEADER:
            raise self._damaged(file)
        header, entries = self._read(file, 8, length), {}
        try:
            for name, entry in json.loads(header).items():
                if name != "__metadata__":
                    first, end = entry["data_offsets"]
                    entries[name] = _Stored(entry["dtype"], entry["shape"], 8 + length + first, end - first)
        except (ValueError, AttributeError, TypeError, KeyError):
            raise self._damaged(file) from None
        self._headers[file] = entries
        return entries

    def tensor(self, file: str, name: str) -> Tensor:
        """Only its own bytes are fetched, since the file may take gigabytes."""
        found = self.tensors_in(file).get(name)
        if found is None:
            raise self._damaged(file)
        if found.dtype not in _FLOATS:
            raise TypeError(
                f"{name} in {file} of {self.name} holds {found.dtype}, but a position table must hold floats"
            )
        dtype = _FLOATS[found.dtype]
        if not 0 < found.size == math.prod(found.shape) * dtype.itemsize:
            raise self._damaged(file)
        return torch.frombuffer(self._read(file, found.start, found.size), dtype=dtype).view(found.shape)

    def _read(self, file: str, start: int, count: int) -> bytearray:
        from huggingface_hub import get_session, hf_hub_url, utils

        url = hf_hub_url(self.name, self._prefix + file, revision=self.commit)
        headers = utils.build_hf_headers(token=self._access.token) | {"Range": f"bytes={start}-{start + count - 1}"}

        def request() -> bytearray:
            data = bytearray()
            with get_session().stream("GET", url, headers=headers, timeout=_TIMEOUT) as response:
                if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                    return data
                utils.hf_raise_for_status(response)
                # A mirror may send the whole file.
                unwanted = 0 if response.status_code == HTTPStatus.PARTIAL_CONTENT else start
                for piece in response.iter_bytes():
                    data += piece[unwanted:]
                    unwanted = max(unwanted - len(piece), 0)
                    if len(data) >= count:
                        break
            return data[:count]

        data = self._ask(request, file)
        if len(data) < count:
            raise self._damaged(file)
        return data

    def _ask(self, request: Callable[[], Answer], file: str) -> Answer:
        return hub_errors.asked(request, self.name, self._revision, file)

    def _in_cache(self, file: str, revision: str | None) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(self.name, self._prefix + file, self._access.cache_dir, revision)
        return Path(found) if isinstance(found, str) else None

    def _damaged(self, file: str) -> ValueError:
        return ValueError(f"{self._prefix}{file} of {self.name} is truncated or damaged; try another revision=")

    def _snapshot(self, path: Path, file: str) -> Path:
        """The cache's folder for one commit, from where it keeps `file`."""
        return path.parents[len(PurePosixPath(self._prefix + file).parts) - 1]

    def _record_commit(self, snapshot: Path) -> None:
        """A download by commit leaves no note of its branch or tag in the cache, and offline use needs one."""
        if self._revision == self.commit:
            return
        ref = snapshot.parents[1] / "refs" / (self._revision or "main")
        with suppress(OSError):  # the cache may be read-only
            if not ref.is_file() or ref.read_text() != self.commit:
                ref.parent.mkdir(parents=True, exist_ok=True)
                with _files.atomic(ref, overwrite=True) as new:
                    new.write_text(self.commit)


def _progress(task: str, report: ProgressCallback) -> Any:
    """A bar for huggingface_hub that reports and does not draw."""
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"file": io.StringIO(), "disable": False})  # type: ignore[no-untyped-call]

        def display(self, *arguments: Any, **options: Any) -> None:
            if self.total:
                report(task, int(self.n), int(self.total))

    return Bar
