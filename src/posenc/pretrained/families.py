"""What each model type does about positions, as rows of data. The defaults are those of transformers' configs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from posenc import checks
from posenc.functional import PairLayout

Config = Mapping[str, Any]


class Key(NamedTuple):
    """A whole number in a config. transformers lets `alias` overrule `name`."""

    name: str
    default: int | None
    alias: str | None = None

    def spelling(self, config: Config) -> str:
        return self.alias if self.alias is not None and self.alias in config else self.name

    def read(self, config: Config, least: int = 1) -> int:
        name = self.spelling(config)
        return checks.integer(name, config.get(name, self.default), least)


def _width(default: int, name: str = "hidden_size") -> Key:
    return Key(name, default, "hidden_size")


def _heads(default: int, name: str = "num_attention_heads") -> Key:
    return Key(name, default, "num_attention_heads")


def _length(default: int) -> Key:
    return Key("max_position_embeddings", default)


@dataclass(frozen=True)
class Rope:
    """Rotated queries and keys."""

    width: Key
    heads: Key
    length: Key
    head_dim: int | None = None  # where it does not default to width / heads
    needs_head_dim: bool = False  # transformers fails on some rules unless the config spells it out
    layout: PairLayout = "half"
    base: float = 10000.0
    base_key: str = "rope_theta"
    fraction: float | None = None  # the default share of a head that turns; None where all of it must
    fraction_key: str = "partial_rotary_factor"
    rotary_dim: Key | None = None  # a model that names the width itself has a fixed table, and reads no other key
    default_rule: Config = field(default_factory=dict)
    longrope_only: bool = False  # it also reads "su" and "yarn" as "longrope"
    original_length: int | None = None  # the default of a top-level original_max_position_embeddings
    layer_type: str | None = None  # its entry in a nested rope_parameters
    takes_rope_scaling: bool = True


@dataclass(frozen=True)
class Table:
    """A row for each position, added to the embeddings."""

    tensor: str  # how the name of its weight ends
    width: Key
    length: Key
    extra_rows: int = 0  # reserved rows, on top of `length`
    pad: Key | None = None  # the rows up to this token's id are reserved, out of `length`
    sinusoid: str | None = None  # the preset that fills it
    sinusoid_key: str | None = None  # the flag that must be set for that
    audio: bool = False  # its length counts frames, and `extend` leaves it alone


@dataclass(frozen=True)
class Grid:
    """A row for each patch of an image."""

    patch: int
    prefix_tokens: int = 1
    antialias: bool = False
    tensor: str = "embeddings.position_embeddings"
    width: Key = _width(768)  # noqa: RUF009 (a tuple)


@dataclass(frozen=True)
class Slopes:
    """ALiBi."""

    heads: Key
    length: Key | None = None  # where transformers builds the bias for a fixed length


@dataclass(frozen=True)
class Buckets:
    """T5's relative bias."""

    tensor: str
    heads: Key
    bidirectional: bool


Scheme = Rope | Table | Grid | Slopes | Buckets


@dataclass(frozen=True)
class Family:
    parts: Mapping[str, Scheme]  # by part or layer type; under "" where there is one
    causal: bool = False
    trained_key: str | None = None  # where a model without a limit records the length it was trained at
    requires: Config = field(default_factory=dict)  # any other value of these dotted keys means another scheme
    ignores: Config = field(default_factory=dict)  # transformers uses these values whatever the config says


def _decoder(width: int, heads: int, length: int, **options: Any) -> Family:
    return Family({"": Rope(_width(width), _heads(heads), _length(length), **options)}, causal=True)


def _layered(full: Rope, *, causal: bool, **sliding: Any) -> Family:
    """Sliding-window layers have a base of their own."""
    rows = replace(full, layer_type="full_attention"), replace(full, layer_type="sliding_attention", **sliding)
    return Family({str(row.layer_type): row for row in rows}, causal=causal)


def _bert(width: Key, **options: Any) -> Family:
    table = Table("embeddings.position_embeddings.weight", width, _length(512), **options)
    return Family({"": table}, requires={"position_embedding_type": "absolute"})


def _stack(name: str, width: Key, length: Key, **options: Any) -> dict[str, Scheme]:
    return {name: Table(f"{name}.embed_positions.weight", width, length, **options)}


def _seq2seq(**options: Any) -> Family:
    sizes = _width(1024, "d_model"), _length(1024)
    return Family(_stack("encoder", *sizes, **options) | _stack("decoder", *sizes, **options))


def _t5(heads: int) -> Family:
    tensor = "{}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
    parts = {p: Buckets(tensor.format(p), _heads(heads, "num_heads"), p == "encoder") for p in ("encoder", "decoder")}
    return Family(parts, trained_key="n_positions")


def _gpt_length(default: int) -> Key:
    return Key("n_positions", default, "max_position_embeddings")


_OSS_RULE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_GPTJ = Rope(
    _width(4096, "n_embd"),
    _heads(16, "n_head"),
    _gpt_length(2048),
    layout="interleaved",
    rotary_dim=Key("rotary_dim", 64),
)

FAMILIES: dict[str, Family] = {
    "llama": _decoder(4096, 32, 2048),
    "mistral": _decoder(4096, 32, 131072),
    "mixtral": _decoder(4096, 32, 131072, base=1e6, needs_head_dim=True),
    "qwen2": _decoder(4096, 32, 32768),
    "qwen2_moe": _decoder(2048, 16, 32768),
    "qwen3": _decoder(4096, 32, 32768, head_dim=128),
    "qwen3_moe": _decoder(2048, 32, 32768),
    "olmo2": _decoder(4096, 32, 2048),
    "gemma": _decoder(3072, 16, 8192, head_dim=256),
    "gemma2": _decoder(2304, 8, 8192, head_dim=256),
    "gemma3_text": _layered(
        Rope(_width(2304), _heads(8), _length(131072), head_dim=256, base=1e6),
        causal=True,
        base=1e4,
        base_key="rope_local_base_freq",
        takes_rope_scaling=False,
    ),
    "phi": _decoder(2048, 32, 2048, fraction=0.5),
    "phi3": _decoder(3072, 32, 4096, fraction=1.0, longrope_only=True, original_length=4096),
    "gpt_neox": _decoder(6144, 64, 2048, base_key="rotary_emb_base", fraction=0.25, fraction_key="rotary_pct"),
    "gpt_oss": _decoder(2880, 64, 131072, head_dim=64, base=150000.0, default_rule=_OSS_RULE),
    "gptj": Family({"": _GPTJ}, causal=True, ignores={"rotary": True}),
    "modernbert": _layered(
        Rope(_width(768), _heads(12), _length(8192), base=160000.0, base_key="global_rope_theta"),
        causal=False,
        base=1e4,
        base_key="local_rope_theta",
    ),
    "bloom": Family({"": Slopes(_heads(8, "n_head"))}, causal=True, trained_key="seq_length"),
    "mpt": Family(
        {"": Slopes(_heads(16, "n_heads"), Key("max_seq_len", 2048))},
        causal=True,
        requires={"attn_config.alibi": True},
        ignores={"attn_config.alibi_bias_max": 8},
    ),
    "t5": _t5(8),
    "mt5": _t5(6),
    "gpt2": Family({"": Table("wpe.weight", _width(768, "n_embd"), _gpt_length(1024))}, causal=True),
    "opt": Family({"": Table("decoder.embed_positions.weight", _width(768), _length(2048), extra_rows=2)}, causal=True),
    "bert": _bert(_width(768)),
    "distilbert": _bert(_width(768, "dim"), sinusoid="paper", sinusoid_key="sinusoidal_pos_embds"),
    "roberta": _bert(_width(768), pad=Key("pad_token_id", 1)),
    "xlm-roberta": _bert(_width(768), pad=Key("pad_token_id", 1)),
    "bart": _seq2seq(extra_rows=2),
    "marian": _seq2seq(sinusoid="marian"),
    "whisper": Family(
        _stack("encoder", _width(384, "d_model"), Key("max_source_positions", 1500), sinusoid="whisper", audio=True)
        | _stack("decoder", _width(384, "d_model"), Key("max_target_positions", 448))
    ),
    "vit": Family({"": Grid(16)}),
    "deit": Family({"": Grid(16, prefix_tokens=2)}),
    "dinov2": Family({"": Grid(14)}),
    "dinov2_with_registers": Family({"": Grid(16, antialias=True)}),
}

#: Models that hold an ordinary language model under `text_config`, and its type where that does not say.
WRAPPERS = {"gemma3": "gemma3_text", "llava": "llama", "llava_next": "llama", "mistral3": "mistral"}
