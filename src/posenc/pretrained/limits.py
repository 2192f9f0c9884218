"""The sizes kept beside a model, in its tokenizer, image processor and sentence-transformers settings."""

from collections.abc import Iterator
from typing import Any

from posenc import checks
from posenc.pretrained.checkpoint import Checkpoint

_UNSET = 10**18  # transformers saves 1e30 for a tokenizer without a limit
#: The file, its key, and who cuts text at that length.
_TEXT_LIMITS = (
    ("tokenizer_config.json", "model_max_length", "the tokenizer"),
    ("sentence_bert_config.json", "max_seq_length", "sentence-transformers"),
)
_TOKENIZERS = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model")

Files = dict[str, dict[str, Any]]


def has_tokenizer(checkpoint: Checkpoint) -> bool:
    return any(file in checkpoint.files for file in _TOKENIZERS)


def text_limits(checkpoint: Checkpoint) -> Iterator[tuple[str, str, int]]:
    """Who cuts text, where that is written, and at how many tokens."""
    for file, key, who in _TEXT_LIMITS:
        limit = checkpoint.read_json(file).get(key)
        if isinstance(limit, (int, float)) and 0 < limit < _UNSET:
            yield who, f"{key} in {file}", int(limit)


def with_length(checkpoint: Checkpoint, old: int | None, new: int) -> Files:
    """The new content of each file that would still cut text at its old length."""
    files = {file: checkpoint.read_json(file) for file, _, _ in _TEXT_LIMITS if file in checkpoint.files}
    for file, key, _ in _TEXT_LIMITS:
        if file in files:
            files[file] |= {name: new for name in ("max_len", "max_length") if files[file].get(name)} | {key: new}

    fast = checkpoint.read_json("tokenizer.json")
    if isinstance(fast.get("truncation"), dict):
        fast["truncation"]["max_length"] = new
        files["tokenizer.json"] = fast
    if isinstance(fast.get("padding"), dict) and isinstance(fast["padding"].get("strategy"), dict):
        fast["padding"]["strategy"] = "BatchLongest"  # padding to the old, fixed length would leave a batch ragged
        files["tokenizer.json"] = fast

    generation = checkpoint.read_json("generation_config.json")
    if old is not None and generation.get("max_length") == old:
        files["generation_config.json"] = generation | {"max_length": new}
    return files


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
