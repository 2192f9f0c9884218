"""Attention in which each query and each key has a position, in memory linear in length. `routes` is the way in."""

from posenc._ops.attention.call import Call
from posenc._ops.attention.formula import Bias, Formula
from posenc._ops.attention.lookup import Lookup
from posenc._ops.attention.routes import attend, attend_capped

__all__ = ["Bias", "Call", "Formula", "Lookup", "attend", "attend_capped"]
