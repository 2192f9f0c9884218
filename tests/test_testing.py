"""Each check of `check_encoding` can fail: every scheme here has one fault."""

import re

import pytest
import torch
from torch import nn

import posenc
from posenc.testing import PROMISES, check_encoding

SMALL = posenc.ModelSpec(dim=8, num_heads=2, max_length=96, causal=True)


class Sound(posenc.Additive):
    def __init__(self, model):
        super().__init__(model.dim)
        self.register_constant("rates", torch.linspace(0.1, 0.9, model.dim))

    def encode(self, positions, *, dtype=None):
        return (positions[..., None] * self.rates.to(dtype)).sin()


class Promotes(Sound):
    def forward(self, x, positions=None, *, offset=0):
        return super().forward(x.float(), positions, offset=offset)


class AnglesIn16Bits(Sound):
    def forward(self, x, positions=None, *, offset=0):
        return x + self.encode(posenc.functional.token_positions(x, positions, offset=offset), dtype=x.dtype)


class AnglesByMatmul(Sound):
    def forward(self, x, positions=None, *, offset=0):
        dtype = torch.promote_types(x.dtype, torch.float32)
        positions = posenc.functional.token_positions(x, positions, offset=offset)
        return (x + (positions[..., None].to(dtype) @ self.rates[None].to(dtype)).sin()).to(x.dtype)


class IgnoresOffset(Sound):
    def forward(self, x, positions=None, *, offset=0):
        return super().forward(x, positions)


class ForgetsTheCache(posenc.Encoding):
    def __init__(self, model):
        super().__init__()

    def attend(self, q, k, v, positions=None, *, causal=False):
        return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)


class FirstRowOnly(Sound):
    def encode(self, positions, *, dtype=None):
        return super().encode(positions[:1].expand_as(positions), dtype=dtype)


class RemembersTheLongest(Sound):
    longest = 20

    def forward(self, x, positions=None, *, offset=0):
        self.longest = max(self.longest, x.shape[1])
        return super().forward(x, positions, offset=offset) * (20 / self.longest)


class Overwrites(Sound):
    def forward(self, x, positions=None, *, offset=0):
        return x.copy_(super().forward(x, positions, offset=offset))


class ReusesItsOutput(Sound):
    out = None

    def forward(self, x, positions=None, *, offset=0):
        self.out = super().forward(x, positions, offset=offset) if self.out is None else self.out
        return self.out


class RandomAndUnsaved(posenc.Additive):
    encode = Sound.encode

    def __init__(self, model):
        super().__init__(model.dim)
        self.register_constant("rates", torch.rand(model.dim))


class Buffered(posenc.Additive):
    encode, persistent = Sound.encode, False

    def __init__(self, model):
        super().__init__(model.dim)
        self.register_buffer("rates", torch.linspace(0.1, 0.9, model.dim), persistent=self.persistent)


class SavesItsBuffer(Buffered):
    persistent = True


class HoldsALambda(Sound):
    def __init__(self, model):
        super().__init__(model)
        self.activation = lambda x: x


class DetachesItsWeight(posenc.RelativeBias):
    def __init__(self, model):
        super().__init__(model.num_heads)
        self.slope = nn.Parameter(torch.zeros(model.num_heads))

    def at(self, distances, dtype):
        return (distances[..., None] * self.slope.detach().to(dtype)).movedim(-1, 0) / 10


class KeepsAnInferenceTensor(Sound):
    gain = None

    def forward(self, x, positions=None, *, offset=0):
        self.gain = torch.ones(()) if self.gain is None else self.gain
        return super().forward(x, positions, offset=offset) * self.gain


class BranchesOnValues(Sound):
    def encode(self, positions, *, dtype=None):
        return super().encode(positions if positions.min() >= 0 else -positions, dtype=dtype)


class LoopsOverTokens(Sound):
    def forward(self, x, positions=None, *, offset=0):
        return super().forward(torch.stack([x[:, n] for n in range(x.shape[1])], 1), positions, offset=offset)


class CountsIn16Bits(Sound):
    def forward(self, x, positions=None, *, offset=0):
        positions = posenc.functional.token_positions(x, positions, offset=offset)
        return super().forward(x, positions.to(x.dtype).double())


class DropsTheMask(Sound):
    def attend(self, q, k, v, positions=None, *, causal=False, **options):
        return super().attend(q, k, v, causal=causal)


class DropsQueryPositions(Sound):
    def attend(self, *arguments, q_positions=None, **options):
        return super().attend(*arguments, **options)


class LearnsInFloat32(Sound):
    def __init__(self, model):
        super().__init__(model)
        self.mix = nn.Linear(model.dim, model.dim)

    def encode(self, positions, *, dtype=None):
        waves = super().encode(positions, dtype=dtype).float()
        return nn.functional.linear(waves, self.mix.weight.float(), self.mix.bias.float()).to(dtype)


FAULTS = [
    (CountsIn16Bits, "dtypes", "past position 256"),
    (DropsTheMask, "masks", "with later keys masked"),
    (DropsQueryPositions, "query positions", "cache"),
    (Promotes, "dtypes", "is torch.float32 for input in torch.float64"),
    (AnglesIn16Bits, "dtypes", "in torch.float16, and in float64"),
    (AnglesByMatmul, "dtypes", "under autocast"),
    (IgnoresOffset, "offsets", "embed's result .* at offset=1"),
    (ForgetsTheCache, "offsets", "attend's result .* with a KV cache"),
    (FirstRowOnly, "per-row positions", "for row 1"),
    (RemembersTheLongest, "no state", "after a longer call"),
    (Overwrites, "no state", "an input was overwritten"),
    (ReusesItsOutput, "no state", "after a call"),
    (RandomAndUnsaved, "no state", "after loading its state dict"),
    (SavesItsBuffer, "no state", "holds rates, which is not learned"),
    (Buffered, "meta init", "built on the meta device"),
    (Buffered, "casting", "after a cast to torch.bfloat16"),
    (HoldsALambda, "pickling", "lambda"),
    (DetachesItsWeight, "gradients", "gives slope a slope of 0,"),
    (KeepsAnInferenceTensor, "gradients", "Inference tensors"),
    (BranchesOnValues, "compile", "Data-dependent"),
    (LoopsOverTokens, "compile", "six lengths took 6 graphs"),
]


@pytest.mark.parametrize(("scheme", "promise", "reason"), FAULTS, ids=lambda value: getattr(value, "__name__", ""))
@pytest.mark.slow
def test_a_fault_is_named(scheme, promise, reason):
    with pytest.raises(AssertionError, match=f"{scheme.__name__} breaks the promise '{promise}': .*{reason}"):
        check_encoding(scheme, model=SMALL, skip=set(PROMISES) - {promise})


def test_every_promise_has_a_fault_above():
    assert {promise for _, promise, _ in FAULTS} == set(PROMISES)


def test_a_sound_scheme_passes_and_the_random_state_is_kept():
    class Local(Sound):
        pass

    state = torch.get_rng_state()
    with torch.no_grad():
        check_encoding(Local)
        check_encoding(LearnsInFloat32, model=SMALL, skip=["compile"])
    assert torch.equal(torch.get_rng_state(), state)


def test_every_broken_promise_is_reported_at_once():
    with pytest.raises(AssertionError) as failure:
        check_encoding(Buffered, skip=["compile"])
    assert re.findall("promise '(.*?)'", str(failure.value)) == ["meta init", "casting"]


def test_wrong_arguments():
    with pytest.raises(ValueError, match="unknown promise 'speed'; choose from dtypes"):
        check_encoding(Sound, skip=["speed"])
    with pytest.raises(TypeError, match="must be a function .* got a ALiBi"):
        check_encoding(posenc.ALiBi(4))
    with pytest.raises(TypeError, match="must return a posenc.Encoding, but gave a Identity"):
        check_encoding(nn.Identity)
