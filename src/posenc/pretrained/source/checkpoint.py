"""A model's files, in a folder or on the hub. Each is fetched when first needed, and none is unpickled or run."""

import json
import os
import posixpath
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from posenc._progress import ProgressCallback, silent
from posenc.pretrained.source import folders, hub, record
from posenc.pretrained.source.weight_names import names_ending, refuse_wrapped

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
PICKLES = (".bin", ".pt", ".pth", ".ckpt")
_ADAPTER = "adapter_config.json"
_SETTINGS = (".json", ".txt", ".model", ".spm", ".tiktoken", ".vocab", ".codes", ".jinja", ".metadata")
_NOTES = (".md", "")  # the model card and the licence
_TOKENIZER_FILE = re.compile("token|vocab|merges|piece")


class Checkpoint:
    """A folder, or one commit of a model on the hub.

    Args:
        revision: a branch, tag or commit on the hub; by default main.
        subfolder: the folder inside `model` that holds config.json. Files are named from there.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        report: ProgressCallback = silent,
        *,
        revision: str | None = None,
        subfolder: str | os.PathLike[str] | None = None,
        access: hub.Access | None = None,
    ) -> None:
        if not isinstance(model, (str, os.PathLike)):
            raise TypeError(f"model must be a hub name or a folder, but got a {type(model).__name__}")
        if revision is not None and not (isinstance(revision, str) and revision):
            raise ValueError(f"revision={revision!r} must be a string that names a branch, tag or commit")
        name, self._subfolder = os.fspath(model), folders.check_subfolder(subfolder)
        self.name = posixpath.join(name, self._subfolder) if self._subfolder else name
        #: None for a model that is read from the hub.
        self.folder: Path | None = None
        #: The commit that every file comes from; None for a folder.
        self.commit: str | None = None
        #: Whether the hub did not answer, so that the files are those which happen to be in its cache.
        self.cached_only = False

        root = Path(name).expanduser()
        if name and root.is_dir():
            if revision is not None:
                raise ValueError(f"{name} is a folder, and only a model on the hub has revisions; leave revision= out")
            self.folder = root / self._subfolder
        elif root.is_file():
            raise NotADirectoryError(f"{name} is a file; name the model's folder, which holds {CONFIG}")
        elif isinstance(model, str) and hub.NAME.fullmatch(model):
            self._hub = hub.Repository(name, revision, self._subfolder, report, access or hub.Access())
            self.commit, self.folder = self._hub.commit, self._hub.cached_folder
            self.cached_only = self.folder is not None
        else:
            raise FileNotFoundError(f"there is no folder {name!r}, and a name on the hub looks like owner/model")

        self.files = folders.visible(self._hub.files if self.folder is None else folders.walk(self.folder))
        if self._subfolder and not self.files:
            raise FileNotFoundError(f"{name} has no files in subfolder={self._subfolder!r}; check the spelling")
        if CONFIG not in self.files:
            raise self._no_config()
        stored = self.read_json(CONFIG)
        #: For an extended model, the source's config with the record of the method.
        self.config = record.opened(stored)
        self.is_sealed = stored.get("model_type") == record.MODEL_TYPE
        if self.folder is not None:
            with suppress(ValueError, OSError):  # a damaged list of modules is an error only where it is needed
                if modules := self._module_folders():
                    self.files = folders.visible(folders.walk(self.folder, modules))

    def path(self, file: str) -> Path:
        if self.folder is None:
            return self._hub.download(file)
        path = self.folder / file
        if folders.dangles(path):
            raise FileNotFoundError(
                f"{file} of {self.name} is a link to {path.readlink()}, which does not exist; restore that or remove "
                "the link, and copy a folder of links with cp -rL"
            )
        return path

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
            return dict.fromkeys(self._hub.tensors_in(WEIGHTS), WEIGHTS)
        if INDEX not in self.files:
            raise self._missing(WEIGHTS)
        found = self.read_json(INDEX).get("weight_map")
        if not isinstance(found, dict) or not all(str(file).endswith(".safetensors") for file in found.values()):
            raise ValueError(f"{INDEX} of {self.name} must have a weight_map from tensors to .safetensors files")
        if absent := sorted(set(found.values()) - set(self.files)):
            raise self._missing(absent[0])
        return found

    def find(self, ending: str, within: Collection[str] = ()) -> str | None:
        """The tensor whose name ends so and has these words, whatever head the model was saved with."""
        found = names_ending(self.tensors, ending, within)
        if len(found) > 1:
            raise ValueError(f"{self.name} has both {found[0]} and {found[1]}; save one model to a folder")
        if not found:
            refuse_wrapped(self.tensors, self.name)  # it may be there, with a wrapper in the middle of its name
        return found[0] if found else None

    def tensor(self, name: str) -> Tensor:
        """Read one tensor and no more: from the hub, only its bytes are fetched."""
        file = self.tensors[name]
        if self._is_here(file):
            with self.open(file) as weights:
                return weights.get_tensor(name).clone()  # type: ignore[no-any-return]
        return self._hub.tensor(file, name)

    @contextmanager
    def open(self, file: str) -> Iterator[Any]:
        try:
            with safe_open(self.path(file), "pt") as weights:
                yield weights
        except SafetensorError as error:
            raise ValueError(
                f"{file} of {self.name} is truncated or damaged ({error}); download it again, with git lfs if cloned"
            ) from None

    def module_files(self) -> list[str]:
        """The files, at any depth, in the folders of sentence-transformers' further modules."""
        prefixes = tuple(f"{folder}/" for folder in self._module_folders())
        return [file for file in self.files if f"{file}/".startswith(prefixes)]

    def standard_files(self) -> list[str]:
        """What transformers and sentence-transformers read, with licence and model card; no other copy of weights.

        A folder's files come before those of the folders inside it.
        """
        self._refuse_adapter()
        kept = set(self.tensors.values())
        for file in self.files:
            folder, _, name = file.rpartition("/")
            is_unused_index = name.endswith(".index.json") and (file != INDEX or WEIGHTS in self.files)
            is_described = Path(name).suffix in _NOTES + _SETTINGS
            if folder in ("", "additional_chat_templates") and is_described and not is_unused_index:
                kept.add(file)
        for file in self.module_files():
            folder, _, name = file.rpartition("/")
            if name == "pytorch_model.bin" and f"{folder}/{WEIGHTS}" not in self.files:
                raise self._missing(f"{folder}/{WEIGHTS}")
            if not name.endswith((*PICKLES, ".py", ".pyc")):
                kept.add(file)
        return sorted(kept, key=lambda file: (file.count("/"), file))

    def tokenizer_files(self) -> list[str]:
        """The files that a tokenizer may read. A dangling link is among them only if it is named like a tokenizer's."""
        files = [file for file in self.files if "/" not in file and file.endswith(_SETTINGS)]
        if self.folder is None:
            return files
        return [file for file in files if _TOKENIZER_FILE.search(file) or not folders.dangles(self.folder / file)]

    def fetch(self) -> Path:
        """A folder that transformers can load, with weights that are whole."""
        self._refuse_adapter()
        refuse_wrapped(self.tensors, self.name)
        if self.folder is None:
            for file in self.standard_files():
                self.path(file)
        for file in set(self.tensors.values()):
            with self.open(file):
                pass
        return self.path(CONFIG).parent

    def _refuse_adapter(self) -> None:
        if _ADAPTER in self.files:
            # transformers applies it only if peft is installed, and peft applies it to the model that it names.
            raise ValueError(
                f"{self.name} holds an adapter beside the model, which only some loaders apply; merge it with peft's "
                f"merge_and_unload and save the result, or use a folder without {_ADAPTER}"
            )

    def _module_folders(self) -> set[str]:
        modules = [entry.get("path") for entry in self.read_json("modules.json", list) if isinstance(entry, dict)]
        routed = self.read_json("router_config.json").get("types") or ()
        return {posixpath.normpath(str(folder)) for folder in (*modules, *routed)} - {"."}

    def _no_config(self) -> OSError:
        if _ADAPTER in self.files:
            return FileNotFoundError(
                f"{self.name} is only an adapter; name its base model, or merge the two with peft's merge_and_unload "
                "and save the result"
            )
        models = [
            posixpath.join(self._subfolder, folder)
            for folder, name in map(posixpath.split, self.files)
            if name == CONFIG and not folder.endswith(("Pooling", "Dense", "Normalize"))
        ]
        fix = f"give subfolder= one of {', '.join(models[:8])}" if models else "name a model that transformers saved"
        return FileNotFoundError(f"{self.name} has no {CONFIG}; {fix}")

    def _missing(self, file: str) -> OSError:
        if self.cached_only:
            return ConnectionError(f"{file} of {self.name} is not in the cache, and {self._hub.failure}")
        pickles = [name for name in self.files if name.endswith(PICKLES)]
        if file.endswith(WEIGHTS) and pickles:
            return FileNotFoundError(
                f"{self.name} has {pickles[0]} but no {file}, and a pickle can run code; if you trust it, "
                "load it with transformers and call save_pretrained"
            )
        return FileNotFoundError(f"{self.name} has no {file}; copy or download the whole model")

    def _is_here(self, file: str) -> bool:
        return self.folder is not None or self._hub.is_downloaded(file)
