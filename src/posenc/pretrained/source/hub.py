"""One commit of a model on the Hugging Face hub: its list of files, whole files, and single tensors."""

import io
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import Tensor

from posenc import _extras, _files
from posenc._progress import ProgressCallback

NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_TIMEOUT = 20  # seconds
_FLOATS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}


class Repository:
    """Files are named from `subfolder`, and all come from the commit that `revision` stood for at the start."""

    def __init__(self, name: str, revision: str | None, subfolder: str, report: ProgressCallback) -> None:
        _extras.require("huggingface_hub")
        from huggingface_hub import model_info, try_to_load_from_cache

        self.name, self._revision, self._report = name, revision, report
        self._prefix = f"{subfolder}/" if subfolder else ""
        self.files: list[str] = []
        self._headers: dict[str, dict[str, Any]] = {}
        #: Where the hub is out of reach: the folder in its cache to read instead.
        self.cached_folder: Path | None = None
        try:
            with self._plain_errors():  # list_repo_files would retry for half a minute where there is no network
                info = model_info(name, revision=revision, timeout=_TIMEOUT)
        except ConnectionError:
            config = try_to_load_from_cache(name, self._prefix + "config.json", revision=revision)
            if not isinstance(config, str):
                raise
            self.cached_folder = Path(config).parent
            self.commit = self._snapshot(Path(config), "config.json").name
            return
        if not info.sha:
            raise ConnectionError(f"the hub names no commit for {name}; check HF_ENDPOINT, or name a folder")
        self.commit, self._full_name = info.sha, info.id  # "gpt2" is short for "openai-community/gpt2"
        paths = (file.rfilename for file in info.siblings or ())
        self.files = [path.removeprefix(self._prefix) for path in paths if path.startswith(self._prefix)]

    def download(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download

        bar = _progress(f"downloading {file}", self._report)
        with self._plain_errors(file):
            path = Path(hf_hub_download(self.name, self._prefix + file, revision=self.commit, tqdm_class=bar))
        self._record_commit(self._snapshot(path, file))
        return path

    def is_downloaded(self, file: str) -> bool:
        from huggingface_hub import try_to_load_from_cache

        return isinstance(try_to_load_from_cache(self.name, self._prefix + file, revision=self.commit), str)

    def tensors_in(self, file: str) -> dict[str, Any]:
        """The dtype, shape and offsets of each tensor of a safetensors file, from its header alone."""
        from huggingface_hub import errors, parse_safetensors_file_metadata

        if file not in self._headers:
            try:
                with self._plain_errors(file):
                    header = parse_safetensors_file_metadata(self.name, self._prefix + file, revision=self.commit)
            except (errors.SafetensorsParsingError, AttributeError, TypeError):  # those two for JSON of another shape
                raise self._damaged(file) from None
            self._headers[file] = header.tensors
        return self._headers[file]

    def tensor(self, file: str, name: str) -> Tensor:
        """Only its own bytes are fetched, since the file may take gigabytes."""
        found = self.tensors_in(file).get(name)
        if found is None:
            raise self._damaged(file)
        if found.dtype not in _FLOATS:
            raise TypeError(
                f"{name} in {file} of {self.name} holds {found.dtype}, but a position table must hold floats"
            )
        first, end = found.data_offsets
        data_start = 8 + int.from_bytes(self._read(file, 0, 8), "little")  # the file begins with its header's length
        data, dtype = self._read(file, data_start + first, end - first), _FLOATS[found.dtype]
        if not data or len(data) != found.parameter_count * dtype.itemsize:
            raise self._damaged(file)
        return torch.frombuffer(bytearray(data), dtype=dtype).view(found.shape)

    def _read(self, file: str, start: int, count: int) -> bytes:
        from huggingface_hub import HfFileSystem

        path = f"{self._full_name}@{self.commit}/{self._prefix}{file}"
        # Without a size it would list the folder, which a mirror may not offer.
        with self._plain_errors(file), HfFileSystem().open(path, cache_type="none", size=start + count) as opened:
            opened.seek(start)
            data: bytes = opened.read(count)
        return data if len(data) <= count else data[start : start + count]  # a mirror may send the whole file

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
                with _files.atomic(ref, overwrite=True) as partial:
                    partial.write_text(self.commit)

    @contextmanager
    def _plain_errors(self, file: str | None = None) -> Iterator[None]:
        from huggingface_hub import errors

        logger = logging.getLogger("huggingface_hub")
        level = logger.level
        logger.setLevel(logging.ERROR)  # it logs each retry
        try:
            yield
        except errors.GatedRepoError:
            raise PermissionError(
                f"{self.name} is gated; accept its terms on the hub, then sign in with: hf auth login"
            ) from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise FileNotFoundError(
                f"there is no folder {self.name!r} and no such model on the hub; check the spelling, "
                "or if it is private, sign in with: hf auth login"
            ) from None
        except errors.HfHubHTTPError as error:
            status = error.response.status_code
            if status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                raise self._damaged(str(file)) from None
            # By status, since a mirror may not say what it did not find.
            if status == HTTPStatus.NOT_FOUND and self._revision and not file:
                raise FileNotFoundError(
                    f"the hub has no {self.name} at revision={self._revision!r}; name one of its branches, tags or "
                    "commits, or leave revision= out"
                ) from None
            wanted = f"{file} of {self.name}" if file else self.name
            raise ConnectionError(f"the hub answered {status} for {wanted}; check the name, or try later") from None
        except (errors.HTTPError, errors.LocalEntryNotFoundError, ConnectionError) as error:  # type: ignore[attr-defined]
            fix = "unset HF_HUB_OFFLINE" if isinstance(error, errors.OfflineModeIsEnabled) else "check the network"
            raise ConnectionError(f"cannot reach the hub to get {self.name}; {fix}, or name a folder") from None
        finally:
            logger.setLevel(level)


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
