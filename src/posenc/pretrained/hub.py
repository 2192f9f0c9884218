"""One commit of a model on the Hugging Face hub: its list of files, whole files, and ranges of bytes."""

import io
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Any

from posenc import _extras, _files
from posenc._progress import ProgressCallback

NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_TIMEOUT = 20  # seconds


class Repository:
    """Files are named from `subfolder`, and all come from the commit that `revision` stood for at the start."""

    def __init__(self, name: str, revision: str | None, subfolder: str, report: ProgressCallback) -> None:
        _extras.require("huggingface_hub")
        from huggingface_hub import model_info, try_to_load_from_cache

        self.name, self._revision, self._report = name, revision, report
        self._prefix = f"{subfolder}/" if subfolder else ""
        self.files: list[str] = []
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
        self.commit = info.sha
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

    def read(self, file: str, start: int, count: int) -> bytearray:
        """`count` bytes from `start` on, or fewer if the file ends first."""
        from huggingface_hub import hf_hub_url, utils

        url = hf_hub_url(self.name, self._prefix + file, revision=self.commit)
        headers = utils.build_hf_headers()  # type: ignore[attr-defined]
        headers |= {"Range": f"bytes={start}-{start + count - 1}", "Accept-Encoding": "identity"}
        request = utils.http_stream_backoff("GET", url, headers=headers, timeout=_TIMEOUT, max_retries=2)  # type: ignore[attr-defined]
        data = bytearray()
        with self._plain_errors(file), request as response:
            if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return data
            utils.hf_raise_for_status(response)  # type: ignore[attr-defined]
            # A server may ignore the range and send the whole file.
            skip = 0 if response.status_code == HTTPStatus.PARTIAL_CONTENT else start
            for chunk in response.iter_bytes():
                data += chunk[skip:]
                skip = max(skip - len(chunk), 0)
                if len(data) >= count:
                    break
        return data[:count]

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
