"""A bias that the caller has written out."""

from dataclasses import dataclass

from torch import Tensor

from posenc._ops.attention.call import Block, Call, Term, sliced


@dataclass
class Dense(Term):
    bias: Tensor  # with the axes of the scores

    may_hide_keys = True

    def part(self, call: Call, block: Block) -> "Dense":
        return Dense(sliced(self.bias, *block))

    def values(self, call: Call) -> Tensor:
        return self.bias.to(call.dtype)

    def rows_and_heads(self, call: Call) -> tuple[int, int]:
        return self.bias.shape[0], self.bias.shape[1]
