"""The sizes kept beside a model, in its tokenizer, image processor and sentence-transformers settings."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from posenc import checks
from posenc.pretrained.source.checkpoint import CONFIG, Checkpoint

_UNSET = 10**18  # transformers saves 1e30 for a tokenizer without a limit
#: sentence-transformers still reads the names that its early releases gave to this file.
_SENTENCE_CONFIGS = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
_SENTENCE_KEYS = (
    "max_seq_length",
    "document_length",
    "processing_kwargs.common.max_length",
    "processing_kwargs.text.max_length",
    "processing_kwargs.chat_template.max_length",
    "processor_kwargs.model_max_length",
    "tokenizer_args.model_max_length",
)
TOKENIZER_CONFIG, _PYLATE_CONFIG = "tokenizer_config.json", "config_sentence_transformers.json"
#: For each file, the keys at whose length a document is cut. A dot leads into a nested object.
_TEXT_LIMITS = {
    TOKENIZER_CONFIG: ("model_max_length",),
    **dict.fromkeys(_SENTENCE_CONFIGS, _SENTENCE_KEYS),
    _PYLATE_CONFIG: ("document_length",),
    "artifact.metadata": ("doc_maxlen",),  # the original ColBERT's
}
#: The keys of a config that `extend` writes.
_SIZE_KEY = re.compile(
    r"max_\w*position|n_positions|max_seq_len|seq_length|context_length|rope_|rotary_emb_base|image_size"
)
_TOKENIZERS = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model")

Files = dict[str, dict[str, Any]]


def has_tokenizer(checkpoint: Checkpoint) -> bool:
    return any(file in checkpoint.files for file in _TOKENIZERS)


def text_limits(checkpoint: Checkpoint) -> Iterator[tuple[str, str, int]]:
    """Who cuts text, where that is written, and at how many tokens."""
    for file, keys in _TEXT_LIMITS.items():
        who = "the tokenizer" if file == TOKENIZER_CONFIG else "sentence-transformers"
        for key, holder, name in _settings(checkpoint.read_json(file), keys):
            if 0 < holder[name] < _UNSET:
                yield who, f"{key} in {file}", int(holder[name])


def with_length(checkpoint: Checkpoint, old: int | None, new: int) -> Files:
    """The new content of each file that would still cut text short of `new`. A higher limit stays."""
    _check_modules(checkpoint)
    files = {file: checkpoint.read_json(file) for file in _TEXT_LIMITS if file in checkpoint.files}
    if "Transformer" in sentence_modules(checkpoint) and not files.keys() & _SENTENCE_CONFIGS:
        files[_SENTENCE_CONFIGS[0]] = {}  # or it cuts at max_position_embeddings, which a dynamic rule leaves as it was
    for file, content in files.items():
        keys = [*_TEXT_LIMITS[file], "max_len", "max_length"]
        if file != _PYLATE_CONFIG or not _pads_queries(content):
            keys.append("query_length")
        for _, holder, name in _settings(content, keys):
            holder[name] = _raised(holder[name], new)
        # Without these two, a loader falls back on a default of its own.
        if file == TOKENIZER_CONFIG:
            content["model_max_length"] = _raised(content.get("model_max_length"), new)
        elif file in _SENTENCE_CONFIGS:
            content["max_seq_length"] = _raised(content.get("max_seq_length"), new)

    fast = checkpoint.read_json("tokenizer.json")
    if isinstance(fast.get("truncation"), dict):
        fast["truncation"]["max_length"] = _raised(fast["truncation"].get("max_length"), new)
        files["tokenizer.json"] = fast
    if isinstance(fast.get("padding"), dict) and isinstance(fast["padding"].get("strategy"), dict):
        fast["padding"]["strategy"] = "BatchLongest"  # padding to the old, fixed length would leave a batch ragged
        files["tokenizer.json"] = fast

    generation = checkpoint.read_json("generation_config.json")
    if old is not None and generation.get("max_length") == old:
        files["generation_config.json"] = generation | {"max_length": new}
    return files


def sentence_modules(checkpoint: Checkpoint) -> list[str]:
    """The classes that sentence-transformers runs, such as Transformer and Pooling."""
    entries = [entry for entry in checkpoint.read_json("modules.json", list) if isinstance(entry, dict)]
    return [str(entry.get("type")).rpartition(".")[2] for entry in entries]


def processed_size(checkpoint: Checkpoint) -> tuple[int, int] | None:
    """The height and width that the image processor gives, where its settings say."""
    for _, _, settings in _processors(checkpoint):
        if (size := settings.get("crop_size" if _crops(settings) else "size")) is not None:
            return _height_width(size)
    return None


def has_image_processor(checkpoint: Checkpoint) -> bool:
    return any(_processors(checkpoint))


def with_image_size(checkpoint: Checkpoint, new: int) -> Files:
    """The new content of each image processor's file. One that crops keeps the same share of the picture."""
    _check_modules(checkpoint)
    files = {}
    for file, content, settings in _processors(checkpoint):
        size = settings.get("size") or {"height": 224, "width": 224}
        if _crops(settings):
            before = _height_width(settings["crop_size"])
            settings["crop_size"] = {"height": new, "width": new}
        else:
            before = _height_width(size)
        if isinstance(size, dict):
            scales = {key: new / before[key == "width"] for key in size}
            settings["size"] = {key: round(edge * scales[key]) for key, edge in size.items() if edge}
        else:
            settings["size"] = round(_height_width(size)[0] * new / before[0])
        files[file] = content
    return files


def _raised(limit: Any, new: int) -> int:
    return int(limit) if isinstance(limit, (int, float)) and new < limit < _UNSET else new


def _settings(content: dict[str, Any], keys: Iterable[str]) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each of the dotted keys that is set to a number, the object that holds it, and its name there."""
    for key in keys:
        *parents, name = key.split(".")
        holder: Any = content
        for parent in parents:
            holder = holder.get(parent) if isinstance(holder, dict) else None
        if isinstance(holder, dict) and isinstance(holder.get(name), (int, float)):
            yield key, holder, name


def _pads_queries(pylate: dict[str, Any]) -> bool:
    """Whether query_length is the width that queries are filled to with scored mask tokens, and so is no mere limit."""
    return "query_expansion" not in pylate and pylate.get("do_query_expansion") is not False


def _check_modules(checkpoint: Checkpoint) -> None:
    """Raise if sentence-transformers would run anything at the old size, whatever the new config says."""
    for file in checkpoint.module_files():
        folder, _, name = file.rpartition("/")
        if name == CONFIG and "model_type" in checkpoint.read_json(file):
            raise ValueError(
                f"{checkpoint.name} also runs the model in {folder}, which would keep its old size; extend that with "
                "subfolder=, and the main model in a copy without modules.json, then put the two together"
            )
    for file in _SENTENCE_CONFIGS:
        content = checkpoint.read_json(file)
        for group in ("config_kwargs", "config_args"):
            for key in filter(_SIZE_KEY.search, content.get(group) or ()):
                raise ValueError(
                    f"{group} in {file} of {checkpoint.name} sets {key}, which would overrule the new config; "
                    f"move it to {CONFIG}"
                )


def _processors(checkpoint: Checkpoint) -> Iterator[tuple[str, dict[str, Any], dict[str, Any]]]:
    """The file, its content, and the image processor's settings in that, in the order that transformers looks."""
    content = checkpoint.read_json("processor_config.json")
    if isinstance(content.get("image_processor"), dict):
        yield "processor_config.json", content, content["image_processor"]
    if content := checkpoint.read_json("preprocessor_config.json"):
        yield "preprocessor_config.json", content, content


def _crops(settings: dict[str, Any]) -> bool:
    return bool(settings.get("crop_size")) and settings.get("do_center_crop", True) is not False


def _height_width(size: Any) -> tuple[int, int]:
    sizes = size if isinstance(size, dict) else {"shortest_edge": size}
    height, width = (sizes.get(key) or sizes.get("shortest_edge") for key in ("height", "width"))
    return checks.integer("the image processor's size", height, 1), checks.integer("its width", width, 1)
