"""What a reader of any kind of encoding does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from posenc import Encoding
from posenc.pretrained.source.keys import Config, Key

#: Only the limits move, and each position means what it did.
EXTRAPOLATE = "extrapolate"
#: A table starts again after its last row.
REPEAT = "repeat"
#: The most numbers in a table that `extend` makes, which is 4 GiB in float32.
MAX_TABLE = 2**30
Unit = Literal["tokens", "pixels", "frames"]


@dataclass(frozen=True, kw_only=True)
class Part:
    """One encoding of a model, as its config describes it."""

    reader: "ConfigReader"
    name: str
    scheme: str
    encoding: Encoding  # any weight is on the meta device until it is filled
    shown: tuple[str, ...] = ()  # the attributes of the encoding that describe it
    unit: Unit = "tokens"
    length: int | None = None  # the longest input that the config provides for
    trained_length: int | None = None
    hard_limit: bool = False  # whether transformers fails on a longer one
    can_cap: bool = False  # whether ReRoPE and its kin are worth trying
    image_size: tuple[int, int] | None = None
    rule: str | None = None  # the name of the scaling rule that it has
    ending: str | None = None  # how the name of its tensor ends, if a checkpoint may hold one
    tensor: str | None = None  # the whole name, once it is found
    stored: Tensor | None = None  # and its values, as (rows, columns)
    #: For an encoding with several weights, in place of `ending`: how the name of each one's tensor ends.
    weights: Mapping[str, str] = field(default_factory=dict)
    is_auxiliary: bool = False  # it is outside attention itself, so it is never the default part, nor extended alone
    warnings: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()  # what else a port of the model must do

    @property
    def endings(self) -> list[str]:
        """Those of all the tensors that it reads."""
        return [self.ending] if self.ending else list(self.weights.values())

    @property
    def needs_weights(self) -> bool:
        return any(weight.is_meta for weight in self.encoding.parameters())


@dataclass(frozen=True)
class Request:
    method: str
    size: int  # in tokens or pixels
    trained_length: int | None = None


@dataclass(frozen=True)
class Change:
    config: dict[str, Any]
    tables: dict[str, Tensor] = field(default_factory=dict)  # by tensor name, as (rows, columns)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class ConfigReader:
    """Where a model type keeps the settings of one encoding. A subclass needs only `read`."""

    name: str = ""  # of its part, in a model that has several
    remark: str | None = None  # what else a port of this model type must do
    gives_trained_size: ClassVar[bool] = False  # so that `trained_length` cannot correct it

    def read(self, config: Config) -> list[Part]:
        raise NotImplementedError

    def keys(self) -> set[str]:
        """The top-level keys of a config that `read` accounts for."""
        values = (getattr(self, each.name) for each in fields(self))
        return {name for key in values if isinstance(key, Key) for name in (key.name, key.alias) if name}

    def filled(self, part: Part, stored: Tensor) -> Part:
        """`part` with the values of its tensor."""
        weight: Any = part.encoding.weight
        stored = as_table(part, stored, tuple(weight.shape))
        part.encoding.weight = nn.Parameter(stored)
        return replace(part, stored=stored)

    def with_tensors(self, part: Part, tensors: Mapping[str, Tensor]) -> Part:
        """`part` with the values of its `weights`. A bias that the model lacks is zero."""
        dtype, state = next(iter(tensors.values())).dtype, {}
        for name, weight in part.encoding.named_parameters():
            stored = tensors[name] if name in tensors else torch.zeros(weight.shape, dtype=dtype, device="cpu")
            state[name] = as_table(replace(part, tensor=part.weights.get(name)), stored, tuple(weight.shape))
        part.encoding.load_state_dict(state, assign=True)
        part.encoding.to("cpu")  # its constants
        return part

    def examined(self, part: Part) -> tuple[Any, list[str]]:
        """What the stored values are, and what is wrong with them."""
        return None, []

    def methods(self, part: Part) -> tuple[str, ...]:
        """The ways to make it take more by its config and weights alone."""
        return (EXTRAPOLATE,)

    def default_method(self, part: Part) -> str:
        """For text, the one that changes nothing on shorter input. `defaults` decides if it suits the model."""
        return EXTRAPOLATE

    @classmethod
    def lengthen(cls, parts: Sequence[Part], request: Request, change: Change) -> None:
        """Edit `change`, whose config is that of the tower that has `parts`. All have readers of this class."""

    def verify(self, part: Part, tower: nn.Module) -> str | None:
        """Raise unless a loaded model does what `part` says. Return what was compared."""
        return None

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "ConfigReader":
        keys = {each.name for each in fields(cls) if "Key" in str(each.type)}
        lists = {name: value for name, value in data.items() if isinstance(value, list)}
        return cls(**{**data, **{name: Key(*value) if name in keys else tuple(value) for name, value in lists.items()}})


def as_table(part: Part, stored: Tensor, shape: tuple[int, ...]) -> Tensor:
    if tuple(stored.shape) not in (shape, (1, *shape)):
        raise ValueError(
            f"{part.tensor} has shape {tuple(stored.shape)}, but its config asks for {shape}; "
            "put the config back as it was, and use posenc extend to change the size"
        )
    return stored.reshape(shape)


def part_name(*words: str) -> str:
    return ".".join(filter(None, words))


def raise_limit(key: Key, config: dict[str, Any], value: int) -> None:
    """A limit that is higher already stays."""
    value = max(value, key.get(config) or 0)
    key.write(config, value)
    if "n_ctx" in config:  # a leftover that transformers no longer reads, but converters to other formats do
        config["n_ctx"] = value


def check_table_size(rows: int, width: int) -> None:
    if rows * width > MAX_TABLE:
        raise ValueError(f"a table of {rows:,} x {width:,} is over the limit of {MAX_TABLE:,} numbers; ask for less")
