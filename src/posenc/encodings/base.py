"""The interface that every scheme shares."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from posenc import checks, functional
from posenc._ops.constant import CPU, Constant
from posenc._ops.torch_compat import ConvertedModule
from posenc.functional import Frequencies, Lookup, Offset, ScoreTerm, Waves

#: The attributes that pickles of release 0.1.0 hold under other names.
_RENAMED = {"_home": "_device_anchor", "_wide": "_slopes_float64", "_narrow": "_slopes_float32"}


class Encoding(ConvertedModule):
    """The three places where a scheme can act on a Transformer. Alone, it is the scheme `"none"`.

    A model calls `embed`, `rotate` and `attend`. A scheme overrides one of the first two, or `score_terms`.

    `positions` is always None (0, 1, 2, …) or a tensor of shape `(seq,)`, `(1, seq)` or `(batch, seq)`. `offset` is
    added to it: an int, or a tensor of one integer or of one for each row.

    Examples:
        >>> pe, x, q = Encoding(), torch.randn(2, 5, 32), torch.randn(2, 4, 5, 8)
        >>> x = pe.embed(x)                      # once, on the token embeddings
        >>> q, k = pe.rotate(q, q)               # each layer, before the KV cache
        >>> pe.attend(q, k, k, causal=True).shape  # each layer, after it
        torch.Size([2, 4, 5, 8])
    """

    #: How much wider `embed` makes its input.
    extra_channels: int = 0
    #: How many coordinates make a position on a grid; None where a position is one number.
    axes: int | None = None
    #: Whether `attend` depends on where the tokens stand, and not only on their distances, so that it needs the offset.
    attends_by_position: bool = False
    #: The `scale` of `attend` where the caller gives none; None is `1 / √head_dim`.
    default_scale: float | None = None
    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        module = super().__new__(cls)
        if torch.empty(0).is_meta:
            module._arguments = args, kwargs  # for _rebuilt_on_cpu
        return module

    def __init__(self) -> None:
        super().__init__()
        self._options: dict[str, Any] = {}
        self._constants: dict[str, Constant | Waves | Frequencies] = {}
        self._device_anchor = _anchor_like(torch.empty(0))

    def embed(self, x: Tensor, positions: Tensor | None = None, *, offset: Offset = 0) -> Tensor:
        """Put positions into token embeddings, `(batch, seq, dim)`. By default, return `x`."""
        return x

    def rotate(
        self, q: Tensor, k: Tensor, positions: Tensor | None = None, *, offset: Offset = 0, length: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """Put positions into the new tokens' queries and keys. By default, return `q, k`."""
        return q, k

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        positions: Tensor | None = None,
        *,
        causal: bool = False,
        mask: Tensor | None = None,
        documents: Tensor | None = None,
        scale: float | None = None,
        dropout: float = 0.0,
        q_positions: Tensor | None = None,
        q_documents: Tensor | None = None,
        window: int | None = None,
        bias: Tensor | None = None,
        lookups: Sequence[Lookup] = (),
    ) -> Tensor:
        """`softmax(q·kᵀ · scale + bias) · v`. Without `q_positions` the queries are the last of the keys.

        A query with no allowed key gives zeros.

        Args:
            q: `(batch, heads, queries, head_dim)`.
            k: `(batch, key_heads, keys, head_dim)`, where `key_heads` divides `heads`.
            v: `(batch, key_heads, keys, any width)`.
            positions: one for each key. A bias needs them only where distances differ from those of the indices.
            causal: let a query see no later key: by position given `q_positions`, and otherwise by index.
            mask: boolean, True where attention is allowed. `(batch, keys)` for padding, or `(batch, heads, queries,
                keys)` with 1 for any shared axis but the last.
            documents: one id for each key; attention stays among equal ids.
            scale: by default `1 / √head_dim`.
            dropout: on the attention weights. It applies only while the module is in training mode.
            q_positions: one for each query, for a preallocated or ring cache. There may then be more queries than keys.
                A grid scheme that acts before `attend` takes plain numbers with it, here and in `positions`.
            q_documents: one id for each query; by default that of its own key.
            window: let a query see only the keys at a distance below this, on either side.
            bias: a tensor of floats to add to the scores, which broadcasts to `(batch, heads, queries, keys)` as in
                SDPA. For a function of the distance, subclass `RelativeBias`.
            lookups: terms that depend on the queries or keys too; see `functional.Lookup`.
        """
        if bias is not None and callable(bias):
            raise TypeError(
                "the bias of a scheme's attend is a tensor, but got a function; "
                "pass that to functional.attend, or make it the `at` of a RelativeBias"
            )
        terms = self.score_terms(q, k, positions, q_positions)
        if self.axes and (terms or q_positions is None):  # they are coordinates, which give no order and no distance
            by_order = {"causal": causal, "window": window, "documents": documents, "q_documents": q_documents}
            functional.pop_query_coordinates({"q_positions": q_positions, **by_order})
            positions = q_positions = None
        return functional.attend(
            q, k, v, positions, terms=terms, dense_bias=bias, lookups=lookups, causal=causal, mask=mask, window=window,
            documents=documents, q_positions=q_positions, q_documents=q_documents,
            scale=self.default_scale if scale is None else scale, dropout=self.dropout_rate(dropout),
        )  # fmt: skip

    def score_terms(
        self, q: Tensor, k: Tensor, positions: Tensor | None, q_positions: Tensor | None
    ) -> list[ScoreTerm]:
        """What the scheme adds to the scores, given these arguments of `attend`. By default, nothing.

        A term is a tensor, as the `bias` of `attend`, or a `Lookup`, a `Product` or a `Far` from `functional`.
        """
        return []

    def dropout_rate(self, dropout: float) -> float:
        """The rate that `attend` applies: none in eval mode."""
        if dropout == 0:
            return 0.0
        rate = checks.probability("dropout", dropout)
        return rate if self.training else 0.0

    def reset_parameters(self) -> None:
        """Draw the learned weights afresh, if there are any."""

    def set_options(self, **options: Any) -> None:
        """Store options as attributes that `repr` shows. They are read-only, so nothing derived from them goes stale.

        A name that the class defines as a method or a property keeps that meaning, and only shows in `repr`.
        """
        for name, value in options.items():
            if isinstance(value, (Tensor, torch.nn.Module)):
                raise TypeError(f"the option {name} is {checks.describe(value)}; assign it, or use register_constant")
            self._options[name] = value
            if not callable(getattr(type(self), name, None)):
                vars(self)[name] = value

    def get_options(self) -> dict[str, Any]:
        """A copy of what `set_options` stored."""
        return dict(self._options)

    def register_constant(self, name: str, tensor: Tensor | Waves | Frequencies) -> None:
        """Store a read-only attribute that follows the module's device. Unlike a buffer, it is never cast or saved."""
        if hasattr(self, name):
            raise ValueError(f"this {type(self).__name__} already has an attribute {name!r}; choose another name")
        if isinstance(tensor, (Waves, Frequencies)):
            self._constants[name] = tensor
        elif checks.tensor(name, tensor).requires_grad:
            raise ValueError(f"the constant {name} would get no gradient; detach it, or make it an nn.Parameter")
        elif tensor.is_meta:
            self._constants[name] = self._rebuilt_on_cpu(name)._constants[name]
        else:
            self._constants[name] = Constant(tensor.tolist(), tensor.dtype)
        self._place_constants()

    def get_constant(self, name: str, device: torch.device) -> Tensor:
        """A constant tensor on any device, such as that of an input. It is copied there only once."""
        return self._constants[name].on(device)  # type: ignore[union-attr]

    @property
    def default_device(self) -> torch.device:
        """Where the module was last moved. It holds the constants, and the results of calls that take no tensor."""
        return self._device_anchor.device

    @property
    def buffer_dtype(self) -> torch.dtype:
        """The dtype that a float buffer would have after the casts that the module has been through."""
        return self._device_anchor.dtype

    def extra_repr(self) -> str:
        """The constructor's options that differ from their defaults, then any that no constructor takes."""
        constructors = [inspect.signature(vars(c)["__init__"]) for c in type(self).__mro__ if "__init__" in vars(c)]
        parameters = constructors[0].parameters
        shown = [
            name for name in parameters if name in self._options and self._options[name] != parameters[name].default
        ]
        known = {name for constructor in constructors for name in constructor.parameters} | {"axes"}
        shown += [name for name in self._options if name not in known]
        return ", ".join(f"{name}={self._options[name]!r}" for name in shown)

    def _rebuilt_on_cpu(self, name: str) -> Any:
        """A tensor made under `torch.device("meta")` has no values, and no checkpoint will bring a constant's."""
        if not torch.empty(0).is_meta or "_arguments" not in vars(self):
            raise ValueError(f'{name} is on the meta device, so it has no values; make it with device="cpu"')
        args, kwargs = self._arguments
        with CPU, torch.random.fork_rng(devices=[]):
            return type(self)(*args, **kwargs)

    def _place_constants(self) -> None:
        """Copy them now, so that no call has to, least of all one that is being compiled or captured."""
        for name, value in self._constants.items():
            if isinstance(value, Frequencies):
                value.place_on(self.default_device)
                vars(self)[name] = value
            elif isinstance(value, Waves):
                value.turns.on(self.default_device)
                vars(self)[name] = value
            elif self._device_anchor.is_mps and value.master.dtype == torch.float64:  # MPS has no float64
                vars(self)[name] = value.master
            else:
                vars(self)[name] = value.on(self.default_device)

    def _on_conversion(self, convert: Callable[[Tensor], Tensor]) -> None:
        self._device_anchor = _anchor_like(convert(self._device_anchor))
        self._place_constants()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_options", ()) or name in vars(self).get("_constants", ()):
            raise AttributeError(f"{name} is fixed once a {type(self).__name__} is built; build another with {name}=")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: value for name, value in state.items() if name not in self._constants and name != "_arguments"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_home" in state:
            state = {_RENAMED.get(name, name): value for name, value in state.items()}
            state["_constants"] = {n: v for n, v in state.items() if isinstance(v, (Constant, Waves, Frequencies))}
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._device_anchor = _anchor_like(self._device_anchor)  # torch.load's map_location may have made it meta
        self._place_constants()


def _anchor_like(x: Tensor) -> Tensor:
    """An empty tensor that follows `.to()` as a buffer would. It is never meta, since formulas load nothing later."""
    return torch.empty(0, dtype=x.dtype, device=CPU if x.is_meta else x.device)
