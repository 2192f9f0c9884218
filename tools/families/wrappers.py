"""The entry of a type that holds other models. Each must be built of the classes that were checked alone."""

import re
from contextlib import suppress
from typing import Any

import transformers
from torch import nn

from posenc.pretrained.describe import families
from posenc.pretrained.describe.description import describe, describe_as
from posenc.pretrained.source.weight_names import names_ending
from tools.families import leaves, tiny
from tools.families.tiny import Raw, Refusal
from tools.families.tracing import POSITIONAL

_TEXT = ("text", "llm", "language", "thinker", "vlm", "decoder")
#: Tables that say where a token is, and are not named so.
_UNNAMED = re.compile(r"(level_embed|queries_embedder)(\.weight)?$")
_DECIDING = re.compile("Attention|Rotary|Embedding|Position|Bias")


def derive(start: Raw) -> dict[str, Any]:
    defaults = tiny.config_of(start)
    optional = [key for key in defaults.sub_configs if getattr(defaults, key, None) is None]
    model = _built([start | {key: {} for key in optional}, start])
    paths = {key: _paths(model, inner) for key, inner in tiny.sub_configs(model.config).items()}
    paths = {key: found for key, found in paths.items() if found}
    inside = tuple(f"{path}." for found in paths.values() for path in found)
    has_own = _has_own_layers(model, inside)
    entry = leaves.derive(start, inside) if has_own else {}
    left_out, towers = [], []
    for key in sorted(paths, key=lambda key: (_name(key) not in _TEXT, list(paths).index(key))):
        tower = _tower(start, key, model, key in optional)
        try:
            towers.append(tower | _checked(model, key, paths[key]))
        except (Refusal, ValueError) as error:
            cause = re.sub(r"^.* is not supported: |; if it works.*", "", str(error))
            if not (towers or has_own):
                raise Refusal(f"its {tower['name']} model is not supported: {cause}") from None
            if not families.is_known(tower["model_type"]) and tower["model_type"] in transformers.CONFIG_MAPPING:
                towers.append(tower)  # a config may name another type, and `inspect` gives the reason for this one
            else:
                left_out.append(f"the {tower['name']} model")
    if not (towers or has_own):
        raise Refusal(leaves.NONE)
    entry |= {
        "towers": towers,
        "undescribed": entry.get("undescribed", [] if has_own else _own_positions(model, inside)) + left_out,
    }
    _check_configs(start, entry)
    return {name: value for name, value in entry.items() if value}


def _name(key: str) -> str:
    return key.removesuffix("_config")


def _built(starts: list[Raw]) -> Any:
    failure = None
    for start in starts:
        try:
            for raw in [*tiny.small_configs(start)][2:]:
                with suppress(Exception):
                    return tiny.build(raw, "meta")
            return tiny.build(tiny.runnable(start), "meta")
        except Exception as error:
            failure = error
    raise (
        failure if isinstance(failure, Refusal) else Refusal("transformers cannot build it from its defaults")
    ) from failure


def _paths(model: Any, config: Any) -> list[str]:
    """Those of the outermost modules that this config is for."""
    found: list[str] = []
    for path, module in model.named_modules():
        own = getattr(module, "config", None)
        is_alike = type(own) is type(config) and type(own) is not type(model.config)
        has_twin = sum(type(other) is type(config) for other in tiny.sub_configs(model.config).values()) > 1
        if (own is config or (is_alike and not has_twin)) and not path.startswith(tuple(f"{each}." for each in found)):
            found.append(path)
    return found


def _has_own_layers(model: Any, inside: tuple[str, ...]) -> bool:
    values = model.config.to_dict()
    own = [module for path, module in model.named_modules() if not f"{path}.".startswith(inside or "\0")]
    has_words = any(
        isinstance(module, nn.Embedding) and len(module.weight) >= values.get("vocab_size", 2**31) for module in own
    )
    return not inside or (has_words and any(key in values for key in ("num_hidden_layers", "n_layers")))


def _own_positions(model: Any, inside: tuple[str, ...]) -> list[str]:
    names = [
        *model.state_dict(),
        *(path for path, module in model.named_modules() if re.search("Rotary|Position", type(module).__name__)),
    ]
    own = [name for name in names if not f"{name}.".startswith(inside)]
    found = {name for name in own if _UNNAMED.search(name)}
    for name in own:
        if word := POSITIONAL.search(name):  # up to the module that is so named, in any layer
            found.add(re.sub(r"\.\d+(?=\.)", ".*", name[: word.end()] + re.match(r"\w*", name[word.end() :])[0]))
    return sorted({name.removesuffix(".weight") for name in found})


def _tower(start: Raw, key: str, model: Any, is_optional: bool) -> dict[str, Any]:
    inner = getattr(model.config, key)
    given = type(inner)
    with suppress(Exception):
        given = type(getattr(tiny.config_of(start | {key: {}}), key))
    tower = {"key": key, "name": _name(key), "model_type": given.model_type}
    other = "llama" if given.model_type != "llama" else "mistral"
    with suppress(Exception):
        if type(getattr(tiny.config_of(start | {key: {"model_type": other}}), key)).model_type == other:
            tower["any_type"] = True
    with suppress(Exception):
        if getattr(tiny.config_of(start | {"max_position_embeddings": 4321}), key).max_position_embeddings == 4321:
            tower["flat"] = True
    if is_optional:
        return tower | {"absent": None}
    return tower | (
        {"absent": absent} if (absent := _absent(getattr(tiny.config_of(start), key), given.model_type)) else {}
    )


def _summary(config: Raw) -> Any:
    try:
        return [(repr(part.encoding), part.length, part.image_size) for part in describe(config).parts.values()]
    except (ValueError, TypeError):
        return None


def _absent(inner: Any, model_type: str) -> Raw:
    """As little of its default config as gives the same encodings."""
    raw = inner.to_dict() | {"model_type": type(inner).model_type}
    wanted = _summary(raw)
    for key in sorted(raw, key=lambda key: key == "model_type"):
        shorter = {name: value for name, value in raw.items() if name != key}
        if _summary({"model_type": model_type} | shorter) == wanted:
            raw = shorter
    return raw


def _checked(model: Any, key: str, paths: list[str]) -> dict[str, Any]:
    """Raise unless this tower is the model that was checked alone. Return how to find its tensors."""
    inner = getattr(model.config, key)
    raw = inner.to_dict() | {"model_type": type(inner).model_type}
    parts = describe(raw).parts.values()
    here = {type(module) for path in paths for module in model.get_submodule(path).modules()}
    alone = {type(module) for module in tiny.build(raw, "meta").modules()}
    if any(_DECIDING.search(kind.__name__) and "Pool" not in kind.__name__ for kind in alone - here):
        raise Refusal("it is built of other classes here than when it stands alone")
    endings = [ending for part in parts if part.needs_weights for ending in part.endings]
    if not endings:
        return {}
    saved = tiny.saved_names(model)
    own = {name for tensor, name in saved.items() if tensor.startswith(tuple(f"{path}." for path in paths))}
    for word in (*min(names_ending(own, endings[0]), default="").split(".")[:-1], None):
        found = [names_ending(saved.values(), ending, [word] if word else []) for ending in endings]
        is_own = word is None or all(name in own for name in saved.values() if word in name.split("."))
        if is_own and word != "model" and all(len(names) == 1 and names[0] in own for names in found):
            is_needed = any(len(names_ending(saved.values(), ending)) > 1 for ending in endings)
            return {"within": word} if is_needed else {}
    raise Refusal("its tables are saved under other names here than when it stands alone")


def _check_configs(start: Raw, entry: dict[str, Any]) -> None:
    """Reading a short config must give what reading transformers' completion of it gives."""
    family = families.family_from(entry)
    for raw in start, start | {tower["key"]: {} for tower in entry["towers"]}:
        try:
            whole = tiny.config_of(raw).to_dict()
        except Exception:
            continue
        try:
            theirs = describe_as(start["model_type"], family, whole).parts
        except (ValueError, TypeError):
            continue  # its defaults cannot run
        try:
            ours = describe_as(start["model_type"], family, raw).parts
        except (ValueError, TypeError):
            if raw is start:
                continue  # the error says which key to add
            raise
        if {name: repr(part.encoding) for name, part in ours.items()} != {
            name: repr(part.encoding) for name, part in theirs.items()
        }:
            raise Refusal("its config changes the settings of the models inside it")
