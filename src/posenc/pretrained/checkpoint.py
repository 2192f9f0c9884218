"""A model's files, in a folder or on the hub. Each is fetched when first needed, and none is unpickled or run."""

import io
import json
import logging
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from posenc import _extras
from posenc._progress import ProgressCallback, silent

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
PICKLES = (".bin", ".pt", ".pth", ".ckpt")
_FLOATS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}
_TIMEOUT = 20  # seconds
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_DESCRIPTIONS = (".json", ".txt", ".model", ".spm", ".tiktoken", ".vocab", ".codes", ".jinja", ".md", "")


class Checkpoint:
    def __init__(self, model: str | os.PathLike[str], report: ProgressCallback = silent) -> None:
        if not isinstance(model, (str, os.PathLike)):
            raise TypeError(f"model must be a hub name or a folder, but got a {type(model).__name__}")
        self.name, self._report = os.fspath(model), report
        #: None for a model on the hub.
        self.folder: Path | None = Path(self.name).expanduser()
        #: Whether the hub was out of reach, so that the files are those which happen to be in its cache.
        self.cached_only = False
        if self.name and self.folder.is_dir():
            self.files = _walk(self.folder)
        elif self.folder.is_file():
            raise NotADirectoryError(f"{self.name} is a file; name the model's folder, which holds {CONFIG}")
        elif isinstance(model, str) and _HUB_NAME.fullmatch(model):
            self.folder, self.files = self._find_on_hub()
        else:
            raise FileNotFoundError(f"there is no folder {self.name!r}, and a name on the hub looks like owner/model")
        if CONFIG not in self.files:
            raise FileNotFoundError(f"{self.name} has no {CONFIG}; name a model that transformers saved")
        self.config = self.read_json(CONFIG)

    def path(self, file: str) -> Path:
        if self.folder is not None:
            return self.folder / file
        from huggingface_hub import hf_hub_download

        with self._hub_errors():
            return Path(hf_hub_download(self.name, file, tqdm_class=_progress(f"downloading {file}", self._report)))

    def read_json(self, file: str, kind: type = dict) -> Any:
        """The file's content, which is empty if there is no such file."""
        if file not in self.files:
            return kind()
        try:
            content = json.loads(self.path(file).read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{file} of {self.name} is not valid JSON: {error}") from None
        if not isinstance(content, kind):
            raise ValueError(f"{file} of {self.name} must hold a JSON {'object' if kind is dict else 'array'}")
        return content

    @property
    def has_weights(self) -> bool:
        return WEIGHTS in self.files or INDEX in self.files

    @cached_property
    def tensors(self) -> dict[str, str]:
        """The file that holds each tensor."""
        if WEIGHTS in self.files:
            if self._is_here(WEIGHTS):
                with self.open(WEIGHTS) as weights:
                    return dict.fromkeys(weights.keys(), WEIGHTS)
            return dict.fromkeys(self._remote_header(WEIGHTS), WEIGHTS)
        if INDEX not in self.files:
            raise self._missing(WEIGHTS)
        found = self.read_json(INDEX).get("weight_map")
        if not isinstance(found, dict) or not all(str(file).endswith(".safetensors") for file in found.values()):
            raise ValueError(f"{INDEX} of {self.name} must have a weight_map from tensors to .safetensors files")
        if absent := sorted(set(found.values()) - set(self.files)):
            raise self._missing(absent[0])
        return found

    def find(self, ending: str) -> str | None:
        """The tensor whose name ends so, whatever head the model was saved with."""
        found = [name for name in self.tensors if name == ending or name.endswith("." + ending)]
        if len(found) > 1:
            raise ValueError(f"{self.name} has both {found[0]} and {found[1]}; save one model to a folder")
        return found[0] if found else None

    def tensor(self, name: str) -> Tensor:
        """Read one tensor and no more: from the hub, only its bytes are fetched."""
        file = self.tensors[name]
        if self._is_here(file):
            with self.open(file) as weights:
                return weights.get_tensor(name).clone()  # type: ignore[no-any-return]
        from huggingface_hub import HfFileSystem

        entry = self._remote_header(file)[name]
        if entry.dtype not in _FLOATS:
            raise TypeError(f"{name} of {self.name} holds {entry.dtype}, but a position table must hold floats")
        first, end = entry.data_offsets
        # safetensors opens only local files, and this one may take gigabytes. Its offsets count from after the header.
        with self._hub_errors(), HfFileSystem().open(f"{self.name}/{file}", cache_type="none") as remote:
            remote.seek(8 + int.from_bytes(remote.read(8), "little") + first)
            data = bytearray(remote.read(end - first))
        if not data or len(data) != math.prod(entry.shape) * _FLOATS[entry.dtype].itemsize:
            raise ValueError(f"{file} of {self.name} is truncated or damaged at {name}")
        return torch.frombuffer(data, dtype=_FLOATS[entry.dtype]).view(entry.shape)

    @contextmanager
    def open(self, file: str) -> Iterator[Any]:
        try:
            with safe_open(self.path(file), "pt") as weights:
                yield weights
        except SafetensorError as error:
            raise ValueError(
                f"{file} of {self.name} is truncated or damaged ({error}); download it again, with git lfs if cloned"
            ) from None

    def standard_files(self) -> list[str]:
        """What transformers and sentence-transformers read, with licence and model card; no other copy of weights."""
        modules = {str(entry.get("path")) for entry in self.read_json("modules.json", list) if isinstance(entry, dict)}
        kept = set(self.tensors.values())
        for file in self.files:
            folder, _, name = file.rpartition("/")
            if folder and folder in modules and name == "pytorch_model.bin" and f"{folder}/{WEIGHTS}" not in self.files:
                raise self._missing(f"{folder}/{WEIGHTS}")
            if name.endswith(".index.json") and (file != INDEX or WEIGHTS in self.files):
                continue
            if folder in {"", "additional_chat_templates", *modules}:
                kept |= {file} if Path(name).suffix in _DESCRIPTIONS or (folder and name == WEIGHTS) else set()
        return sorted(kept)

    def fetch(self) -> Path:
        """A folder with all the standard files, and weights that are whole."""
        for file in self.standard_files():
            self.path(file)
        for file in set(self.tensors.values()):
            with self.open(file):
                pass
        return self.path(CONFIG).parent

    def _missing(self, file: str) -> OSError:
        if self.cached_only:
            return ConnectionError(f"cannot reach the hub, and {file} of {self.name} is not in the cache")
        pickles = [name for name in self.files if name.endswith(PICKLES)]
        if file.endswith(WEIGHTS) and pickles:
            return FileNotFoundError(
                f"{self.name} has {pickles[0]} but no {file}, and a pickle can run code; if you trust it, "
                "load it with transformers and call save_pretrained"
            )
        return FileNotFoundError(f"{self.name} has no {file}; copy or download the whole model")

    def _is_here(self, file: str) -> bool:
        return self.folder is not None or (self.path(CONFIG).parent / file).is_file()

    def _remote_header(self, file: str) -> dict[str, Any]:
        from huggingface_hub import parse_safetensors_file_metadata

        with self._hub_errors():
            return dict(parse_safetensors_file_metadata(self.name, file).tensors)

    def _find_on_hub(self) -> tuple[Path | None, list[str]]:
        _extras.require("huggingface_hub")
        from huggingface_hub import model_info, try_to_load_from_cache

        try:
            with self._hub_errors():  # list_repo_files would retry for half a minute where there is no network
                files = [file.rfilename for file in model_info(self.name, timeout=_TIMEOUT).siblings or ()]
            return None, sorted(file for file in files if not re.search(r"(^|/)\.", file))
        except ConnectionError:
            cached = try_to_load_from_cache(self.name, CONFIG)
            if not isinstance(cached, str):
                raise
        self.cached_only = True
        return Path(cached).parent, _walk(Path(cached).parent)

    @contextmanager
    def _hub_errors(self) -> Iterator[None]:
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
        except errors.SafetensorsParsingError as error:
            raise ValueError(f"the weights of {self.name} are truncated or damaged: {error}") from None
        except errors.HfHubHTTPError as error:
            status = error.response.status_code
            raise ConnectionError(f"the hub answered {status} for {self.name}; check the name, or try later") from None
        except (errors.HTTPError, errors.LocalEntryNotFoundError, ConnectionError) as error:  # type: ignore[attr-defined]
            fix = "unset HF_HUB_OFFLINE" if isinstance(error, errors.OfflineModeIsEnabled) else "check the network"
            raise ConnectionError(f"cannot reach the hub to get {self.name}; {fix}, or name a folder") from None
        finally:
            logger.setLevel(level)


def _walk(folder: Path) -> list[str]:
    """Two levels are all that a model has, and the folder may hold much else."""
    found = (path.relative_to(folder) for pattern in ("*", "*/*") for path in folder.glob(pattern) if path.is_file())
    return sorted(path.as_posix() for path in found if not any(part.startswith(".") for part in path.parts))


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
