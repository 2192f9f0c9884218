"""The module of a transformers model that computes its angles: ours in its place, and the two compared."""

import copy
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from posenc import RotaryBase
from posenc.functional import all_true
from posenc.pretrained.describe.readers.rotary.spec import AngleFormat

#: Relative. transformers computes its frequencies in float32.
TOLERANCE = 1e-4
_NO_IMAGES = (
    "this method counts distances in tokens, which the coordinates of an image are not; unpatch the model first"
)


class ExactAngles(nn.Module):
    """Exact angles in place of those of `original`.

    Args:
        rotaries: by layer type, which is None in a model that has one.
        form: that which the model's own function takes; None for one value a pair, in float32, which ours takes.
        is_text: refuse coordinates that differ between the axes, as those of an image do.
        defers_below: while all positions are below this, give the angles of `original`, unless a cast has rounded its
            frequencies.
    """

    def __init__(
        self,
        original: nn.Module,
        rotaries: Mapping[Any, RotaryBase],
        form: AngleFormat | None,
        length: int | None,
        is_text: bool = False,
        defers_below: float = 0,
    ) -> None:
        super().__init__()
        self.original, self.form, self.length = original, form, length  # as a child, it follows the model's device
        self.is_text, self.defers_below = is_text, defers_below
        self.rotaries = nn.ModuleDict({name or "all": copy.deepcopy(rotary) for name, rotary in rotaries.items()})
        self.rotaries.to(next(original.buffers(), torch.empty(0)).device)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "original":
                raise
            return getattr(self.original, name)  # some models ask it for their layer types

    def forward(self, x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> Any:
        if self.is_text and position_ids.ndim == 3 and not all_true(position_ids == position_ids[:1], _NO_IMAGES):
            raise ValueError(_NO_IMAGES)
        if self._defers(position_ids):
            forget_earlier_calls(self.original)
            return self.original(x, position_ids, *filter(None, [layer_type]))
        rotary: Any = self.rotaries[layer_type or "all"]
        if rotary.axes:
            position_ids = position_ids.expand(rotary.axes, -1, -1).movedim(0, -1)
        cos, sin = rotary.cos_sin(position_ids, length=self.length, dtype=torch.promote_types(x.dtype, torch.float32))
        if self.form is None:
            return cos, sin
        sin = sin * rotary.direction  # the model's own function gives the direction
        if self.form == "complex":
            return torch.complex(cos, sin)
        both = (sin, cos) if self.form == "sines first" else (cos, sin)
        return tuple(_widened(values, self.form).to(x.dtype) for values in both)

    def _defers(self, position_ids: Tensor) -> bool:
        if not self.defers_below or any(buffer.itemsize < 4 for buffer in self.original.buffers()):
            return False
        return self.defers_below == math.inf or bool(position_ids.max() < self.defers_below)


def is_dynamic(module: nn.Module) -> bool:
    return "dynamic" in str(getattr(module, "rope_type", ""))


def forget_earlier_calls(module: Any, *hook_arguments: Any) -> None:
    """transformers' dynamic rule keeps the frequencies of its longest input. This also serves as a forward pre-hook."""
    if not is_dynamic(module):
        return
    for name in [name for name in vars(module) if name.endswith("max_seq_len_cached")]:
        prefix = name.removesuffix("max_seq_len_cached")  # the type of layer, if there are several
        if getattr(module, name) > module.original_max_seq_len:
            setattr(module, name, module.original_max_seq_len)
            setattr(module, f"{prefix}inv_freq", getattr(module, f"{prefix}original_inv_freq").clone())


def start_afresh(module: Any, args: Any, kwargs: Any) -> None:
    """A forward pre-hook for a dynamic rule, whose frequencies at a step would differ from those of the cached keys."""
    positions = args[1] if len(args) > 1 else kwargs["position_ids"]
    if positions.min() > 0 and positions.max() >= module.original_max_seq_len:
        raise ValueError(
            f"past {module.original_max_seq_len:,} tokens the dynamic rule changes its frequencies at every step, "
            "so cached keys go stale; call posenc.pretrained.patch(model, length=) with the final length"
        )
    forget_earlier_calls(module)


def own_modules(tower: nn.Module) -> Iterator[nn.Module]:
    """The modules of a model, without those of any other type of model inside it."""
    model_type = getattr(tower, "config").model_type  # noqa: B009 (for the type checker)
    waiting = [tower]
    while waiting:
        module = waiting.pop()
        if getattr(getattr(module, "config", None), "model_type", model_type) == model_type:
            yield module
            if not isinstance(module, ExactAngles):
                waiting.extend(module.children())


def rotary_modules(tower: nn.Module) -> list[tuple[nn.Module, str, nn.Module]]:
    """Each as its parent, its name there, and itself as it was before any patch."""
    return [
        (parent, name, child.original if isinstance(child, ExactAngles) else child)
        for parent in own_modules(tower)
        if not isinstance(parent, ExactAngles)
        for name, child in parent.named_children()
        if name == "rotary_emb"
        or isinstance(child, ExactAngles)
        or re.search("Rotary.*Embedding$", type(child).__name__)
    ]


def difference(module: nn.Module, rotary: RotaryBase, layer_type: str | None, form: AngleFormat, length: int) -> float:
    """The largest relative error in a frequency or the attention factor of `module`, in a sequence of `length`."""
    steps = torch.eye(rotary.axes or 1, dtype=torch.long)
    positions = torch.cat((steps, torch.full_like(steps[:, :1], length - 1)), 1)  # axes x tokens
    arguments = (torch.zeros(1), positions[:, None] if rotary.axes else positions, *filter(None, [layer_type]))
    own = copy.deepcopy(module).cpu()  # a dynamic rule remembers the longest input
    ours, theirs = (
        _turns(each(*arguments), form)[0, :-1] for each in (ExactAngles(own, {layer_type: rotary}, form, length), own)
    )
    if ours.shape != theirs.shape:
        return torch.inf
    angles = (theirs.angle() - ours.angle()).abs() / ours.angle().abs().clamp(min=1e-30)
    return float(torch.maximum(angles, (theirs.abs() / ours.abs() - 1).abs()).nan_to_num(torch.inf).max())


def _turns(output: Any, form: AngleFormat) -> Tensor:
    if form == "complex":
        return output.to(torch.complex128)  # type: ignore[no-any-return]
    cos, sin = output[::-1] if form == "sines first" else output
    return torch.complex(cos.double(), sin.double())


def _widened(values: Tensor, form: AngleFormat) -> Tensor:
    if form == "halves":
        return torch.cat((values, values), -1)
    return values.repeat_interleave(2, -1) if form == "pairs" else values
