"""DeBERTa's relative attention, which its config switches on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from posenc import Disentangled, Encoding, checks
from posenc.pretrained.describe.readers.base import Change, Part, Request
from posenc.pretrained.describe.readers.by_layer import LayerReader
from posenc.pretrained.source.keys import Config, Key

_SWITCH, _TERMS, _DISTANCE = "relative_attention", "pos_att_type", "max_relative_positions"
_PROJECTIONS = {"c2p": "key_proj.", "p2c": "query_proj."}


@dataclass(frozen=True, kw_only=True)
class DisentangledReader(LayerReader):
    """`weights` has all that a config can ask for. The keys that are None came with DeBERTa V2."""

    width: Key
    heads: Key
    length: Key
    buckets: Key | None = None
    norm: Key | None = None
    norm_eps: Key | None = None
    shared: Key | None = None  # whether the embeddings go through the layer's own projections of queries and keys
    kernel: Key | None = None  # of a convolution beside the first layer
    scheme = "disentangled"
    shown = ("dim", "num_heads", "buckets", "max_distance", "terms")

    def read(self, config: Config) -> list[Part]:
        if not config.get(_SWITCH) or not _terms(config):
            return []
        return [replace(part, trained_length=self.length.read(config)) for part in super().read(config)]

    def keys(self) -> set[str]:
        return super().keys() | {_SWITCH, _TERMS, _DISTANCE}

    def encoding(self, config: Config, layer: int) -> Encoding:
        distance = checks.integer(_DISTANCE, config.get(_DISTANCE, -1))
        distance = distance if distance > 0 else self.length.read(config)
        buckets = self.buckets.read(config, -1) if self.buckets else -1
        return Disentangled(
            self.width.read(config),
            self.heads.read(config),
            self.head_width(config),
            buckets=buckets if buckets > 0 else distance,
            max_distance=distance if buckets > 0 else None,
            terms=_terms(config),
            norm_eps=self.norm_eps.get(config) if self.norm_eps and self._has_norm(config) else None,
        )

    def tensors(self, config: Config) -> Mapping[str, str]:
        used = ["embeddings.", *(_PROJECTIONS[term] for term in _terms(config))]
        if self._has_norm(config):
            used.append("norm.")
        found = {name: ending for name, ending in self.weights.items() if name.startswith(tuple(used))}
        if self.shared and self.shared.get(config):
            # key_proj in place of pos_key_proj, and so for the queries
            return {name: ending.replace(".pos_", ".") for name, ending in found.items()}
        return found

    def remarks(self, config: Config, layer: int) -> tuple[str, ...]:
        size = self.kernel.read(config, 0) if self.kernel and layer == 0 else 0
        return (f"encoder.conv adds a convolution over {size} tokens to this layer's output",) if size else ()

    @classmethod
    def lengthen(cls, parts: Sequence[Part], request: Request, change: Change) -> None:
        """Without a distance of its own it follows the length of the table, which may be about to rise."""
        options = parts[0].encoding.get_options()
        change.config[_DISTANCE] = options["max_distance"] or options["buckets"]

    def _has_norm(self, config: Config) -> bool:
        return self.norm is not None and "layer_norm" in _words(self.norm.get(config))


def _terms(config: Config) -> tuple[str, ...]:
    given = config.get(_TERMS) or ()
    words = _words(given) if isinstance(given, str) else checks.sequence(_TERMS, given)
    return tuple(term for term in _PROJECTIONS if term in words)


def _words(text: object) -> list[str]:
    return [word.strip() for word in str(text).lower().split("|")]
