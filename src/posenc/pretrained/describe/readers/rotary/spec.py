"""How the rotary model types differ."""

import re
from dataclasses import dataclass, field
from typing import Literal

from posenc import checks
from posenc.functional import Channels, PairLayout
from posenc.pretrained.describe.readers.base import ConfigReader, Unit
from posenc.pretrained.source.keys import Config, Key, mapping

ORIGINAL = "original_max_position_embeddings"
FRACTION = "partial_rotary_factor"
SECTIONS = "mrope_section"
#: What a rotary module returns: cosines and sines with each value in both halves, twice in a row, or once; the same
#: with the sines first; or one complex number for each pair.
AngleFormat = Literal["halves", "pairs", "once", "sines first", "complex"]


@dataclass(frozen=True, kw_only=True)
class Heads(ConfigReader):
    """A kind that needs the width of a head: `head_dim` where that is set, or else `width / heads`."""

    width: Key | None = None
    heads: Key | None = None
    head_dim: Key | None = None

    def head_width(self, config: Config) -> int:
        if self.head_dim and (self.head_dim.get(config) is not None or not self.width):
            return self.head_dim.read(config)
        if self.width is None or self.heads is None:
            raise ValueError("the width of a head needs head_dim, or both width and heads")
        return self.width.read(config) // self.heads.read(config)


@dataclass(frozen=True, kw_only=True)
class RotarySpec(Heads):
    length: Key
    unit: Unit = "tokens"
    hybrid: bool = False  # some layers are recurrent or convolutional, and have no queries and keys
    is_optional: bool = False  # with a base of null, nothing rotates
    chunked: bool = False  # the layers that rotate attend within chunks

    # Which channels turn.
    layout: PairLayout = "half"
    channels: Channels = "first"
    direction: int = 1
    fraction: float | None = None  # the default share of a head that turns; None where all of it must
    fraction_key: str | None = FRACTION
    rotated: Key | None = None  # that share as a number of channels
    unrotated: Key | None = None  # channels that a head has besides its `head_dim`, in latent attention
    rotary_dim: Key | None = None  # a model that names the width so has a fixed table, and reads no other key

    # Where the frequencies are set. A top-level key is None where transformers reads none.
    base: float = 10000.0
    base_key: str | None = "rope_theta"
    default_rule: Config | None = field(default_factory=dict)  # its entry, for a config with no rope_parameters
    layer_type: str | None = None  # the name of its entry, where rope_parameters has several
    layer_types: tuple[str, ...] = ()  # the names of all
    fills_entry: bool = True  # a missing entry takes the defaults; otherwise such layers are absent, or do not rotate
    takes_rope_scaling: bool = True
    original_length: int | None = None  # the default of a top-level original_max_position_embeddings
    layer_bases: str | None = None  # a list with the base again for each layer, or 0 where that does not rotate
    scaled_layers: str | None = None  # a list of the layers that follow the rule
    kept: tuple[str, ...] = ()  # keys of an entry that do not change the frequencies

    # Which rules it takes.
    unchecked: tuple[str, ...] = ()  # rules and keys with which transformers fails, or does something of its own
    needs_head_dim: bool = False  # transformers fails on some rules unless the config spells it out
    longrope_only: bool = False  # it also reads "su" and "yarn" as "longrope"
    short_only: bool = False  # under longrope, transformers never turns to the long factors, as the original does
    mscales: bool = False  # short_mscale and long_mscale give the attention factor of every rule
    alpha: bool = False  # "dynamic" with an alpha is a fixed, larger base
    scales_scores: bool = False  # mscale_all_dim also multiplies the scores
    yarn_defaults: Config = field(default_factory=dict)  # under rope_scaling

    # Time, height and width, in a model that also takes images.
    sections: tuple[int, ...] | None = None
    assignment: Literal["sectioned", "interleaved"] = "sectioned"

    # A sparse indexer, which chooses the keys that attention sees, turns its own by the same angles.
    indexer_width: Key | None = None
    indexer_layout: PairLayout = "half"
    indexer_channels: Channels = "first"
    indexer_layers: str | None = None  # the type of layer that has one, where a model may have none

    # What `patch` replaces.
    angles: AngleFormat = "halves"
    operands: int = 2  # how many tensors apply_rotary_pos_emb turns; 0 where the model keeps its own function
    patchable: bool = True

    def head_width(self, config: Config) -> int:
        """That of the first layer of its type, where the config sets one for single layers."""
        if self.layer_type and "per_layer_config" in config:
            types = checks.sequence("layer_types", config.get("layer_types") or ())
            given = mapping("per_layer_config", config["per_layer_config"])
            for layer, settings in given.items():
                if types[int(layer) :][:1] == (self.layer_type,) and "head_dim" in settings:
                    return checks.width("head_dim", settings["head_dim"])
            if self.head_dim and self.head_dim.name != "head_dim" and "head_dim" in config:
                return checks.width("head_dim", config["head_dim"])
        return super().head_width(config)


def is_local(name: str) -> bool:
    """Whether the layers of this name see only a window, and so never meet a longer distance."""
    return re.search(r"sliding|local|(^|\.)main$", name) is not None
