"""The ways to make a model take more, each as a change to its config and tables. `evaluate` and `extend` share them."""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from posenc import Learned, LearnedGrid, Rotary, Sinusoidal, checks, functional
from posenc.pretrained import rope
from posenc.pretrained.families import Config, Grid, Rope, Slopes, Table
from posenc.pretrained.parts import Model, Part, describe, pair, text_config

SCALINGS = ("yarn", "linear", "ntk", "dynamic", "llama3")
#: Only the limits move, and each position means what it did.
EXTRAPOLATE = "extrapolate"
#: The options of a model's own YaRN that do not depend on its factor, and so hold for a new one.
_YARN_SHAPE = ("beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim")


@dataclass(frozen=True)
class Change:
    config: dict[str, Any]
    tables: dict[str, Tensor] = field(default_factory=dict)  # by tensor name, as (rows, columns)
    notes: list[str] = field(default_factory=list)


def methods_for(model: Model) -> tuple[str, ...]:
    """The default comes first."""
    parts = model.text_parts
    if not parts:
        return ("interpolate",)
    if any(isinstance(part.encoding, Learned) for part in parts):
        return ("interpolate", "append")
    return (
        (*SCALINGS, EXTRAPOLATE) if isinstance(parts[0].row, Rope) and not parts[0].has_hard_limit else (EXTRAPOLATE,)
    )


def check_method(model: Model, method: str) -> str:
    methods = methods_for(model)
    if method not in methods:
        raise ValueError(
            f"the method {method!r} does not apply to {model.model_type}; choose from {', '.join(methods)}"
        )
    return method


def existing_rule(model: Model) -> str | None:
    encoding = model.text_parts[0].encoding
    return type(encoding.scaling).__name__ if isinstance(encoding, Rotary) and encoding.scaling is not None else None


def check_trained_length(model: Model, trained_length: int | None) -> None:
    if trained_length is None:
        return
    checks.integer("trained_length", trained_length, 2)
    if not model.text_parts or isinstance(model.text_parts[0].row, Table):
        raise ValueError(f"the table of {model.model_type} gives its trained size; leave trained_length= out")


def lengthen(model: Model, config: Config, method: str, length: int, trained_length: int | None = None) -> Change:
    """`config` is the whole of the one that `model` describes, and is left as it is."""
    change = Change(copy.deepcopy(dict(config)))
    text = text_config(change.config)[1]
    for part in model.text_parts:
        row = part.row
        if isinstance(row, (Rope, Table, Slopes)) and row.length is not None:
            value = length + (row.pad.read(text, 0) + 1 if isinstance(row, Table) and row.pad else 0)
            # n_ctx is a leftover that transformers no longer reads, but converters to other formats do.
            text.update({key: value for key in (row.length.alias, "n_ctx") if key in text} | {row.length.name: value})
        if isinstance(row, Table) and part.tensor is not None:
            change.tables[part.tensor] = _longer_table(part, method, length)
            if row.sinusoid_key and method != EXTRAPOLATE and text.get(row.sinusoid_key):
                text[row.sinusoid_key] = False
    if method in SCALINGS:
        _scale(model, text, method, length, trained_length, change.notes)
    elif existing_rule(model) and repr(describe(change.config).text_parts[0].encoding) != repr(
        model.text_parts[0].encoding
    ):
        raise ValueError(
            f"this model's {existing_rule(model)} rule depends on max_position_embeddings, so raising that alone would "
            "change it; choose another method, with replace_scaling=True"
        )
    elif rows := [row for row in model.family.parts.values() if isinstance(row, Rope) and row.rotary_dim is None]:
        rope.write(text, rows, [rope.read(model.config, row).settings for row in rows])  # the same, in every spelling
    return change


def enlarge(model: Model, config: Config, image_size: int) -> Change:
    part = model.parts[""]
    row, grid = part.row, part.encoding
    assert isinstance(row, Grid)
    assert isinstance(grid, LearnedGrid)
    patch = pair(config, "patch_size", row.patch)
    for edge in patch:
        if image_size % edge:
            below = max(image_size // edge, 1) * edge
            raise ValueError(
                f"image_size={image_size} is no whole number of {edge}-pixel patches; try {below} or {below + edge}"
            )
    shape = image_size // patch[0], image_size // patch[1]
    table = functional.resize_grid(
        grid.weight.detach(), grid.shape, shape, prefix_tokens=row.prefix_tokens, antialias=row.antialias
    )
    return Change({**config, "image_size": image_size}, {str(part.tensor): table})


def _longer_table(part: Part, method: Any, length: int) -> Tensor:
    table, stored = part.encoding, part.stored
    assert stored is not None
    if isinstance(table, Sinusoidal):
        return torch.cat((stored, table.table(length - len(stored), offset=len(stored), dtype=stored.dtype)))
    assert isinstance(table, Learned)
    with torch.random.fork_rng(devices=[]):  # so that `extend` writes the very rows that `evaluate` measured
        torch.default_generator.manual_seed(0)
        return table.resized(length, method).weight.detach()


def _scale(model: Model, text: dict[str, Any], method: str, length: int, trained: int | None, notes: list[str]) -> None:
    """Only the first row is scaled: any other is for sliding-window layers, which never see further than before."""
    rows = [row for row in model.family.parts.values() if isinstance(row, Rope)]
    first, *others = (rope.read(model.config, row) for row in rows)
    if first.settings["rope_type"] == "proportional":
        raise ValueError(
            f"this model rotates only some pairs (rope_type 'proportional'), and {method} would rotate them all; "
            "use method='extrapolate'"
        )
    trained = trained or first.trained_length
    factor, width = length / trained, first.rotary.rotary_dim
    plain = {key: first.settings[key] for key in ("rope_theta", rope.FRACTION) if key in first.settings}
    shape = {key: first.settings[key] for key in _YARN_SHAPE if key in first.settings}
    rules: dict[str, dict[str, Any]] = {
        "yarn": {"factor": factor, rope.ORIGINAL: trained} | shape,
        "linear": {"factor": factor},
        "ntk": {"rope_type": "default", "rope_theta": first.rotary.base * factor ** (width / max(width - 2, 2))},
        "dynamic": {"factor": factor},
        "llama3": {"factor": factor, rope.ORIGINAL: trained, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    }
    entry = {"rope_type": method} | plain | rules[method]
    if rows[0].longrope_only and method != "ntk":
        entry = plain | _as_longrope(first.rotary, entry, trained, length)
        notes.append(
            f"{model.model_type} takes no rule but longrope, so {method} is written as its factors, "
            "with longrope's own attention factor"
        )
    elif method == "dynamic":
        text[rows[0].length.name] = trained  # transformers starts to scale at this length
    rope.write(text, rows, [entry, *(other.settings for other in others)])
    if replaced := existing_rule(model):
        notes.append(f"the model's own {replaced} rule is replaced by one that scales from {trained:,} tokens")


def _as_longrope(old: Rotary, entry: Config, trained: int, length: int) -> dict[str, Any]:
    """A rule as one divisor for each pair. Dynamic scaling becomes a single step, at the trained length.

    The rule's attention factor is not kept: transformers 4 refuses that key here, and other engines pass over it.
    """
    rule = rope.rule_of(entry, trained, 1.0)
    plain, scaled = (Rotary(old.rotary_dim, base=old.base, scaling=scaling) for scaling in (None, rule))
    return {
        "rope_type": "longrope",
        "short_factor": (plain.frequencies() / scaled.frequencies(trained)).tolist(),
        "long_factor": (plain.frequencies() / scaled.frequencies(length)).tolist(),
        rope.ORIGINAL: trained,
    }
