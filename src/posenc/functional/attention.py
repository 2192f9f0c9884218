"""Attention in which each query and each key has a position, with masks, documents, a window and biases."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from posenc import checks
from posenc._ops.attention import bias_cache, capped, masks, route
from posenc._ops.attention.call import Call, Mask, Positions, Term
from posenc._ops.attention.terms.dense import Dense
from posenc._ops.attention.terms.formula import BiasFunction, Formula
from posenc._ops.torch_compat import all_true, autocast_dtype
from posenc.functional._arguments import one_for_each
from posenc.functional.lookups import Lookup, checked_lookups


class Far(NamedTuple):
    """Other queries and keys for the pairs that are `distance` or more apart, as in `ReRoPE`.

    `move(x, positions, side)` makes them: from the keys with `side` 0, and from the queries with 1 for the keys behind
    them and −1 for those ahead. It is called only for the sides that can have such keys. Queries before the position
    `start` score every key as a near one.

    `step_scores(q, k, q_position, k_positions)` may offer a faster way for one query: its products with all the keys,
    near and far. The queries of the heads that share a key come as `(batch, key_heads, group, head_dim)`.

    At a `temperature` of `T`, the far keys on one side, with scores `s`, share one weight by `softmax(s / T)`. Beside
    the near keys, that weight has the score `T · logsumexp(s / T)`. At 1 this is the usual softmax.

    Examples:
        >>> no_far_scores = Far(2, lambda x, positions, side: x * 0)
        >>> q, v = torch.ones(1, 1, 3, 1), torch.eye(3)[None, None]
        >>> attend(q, q, v, far=no_far_scores, causal=True)[0, 0, 2]
        tensor([0.1554, 0.4223, 0.4223])
    """

    distance: int
    move: Callable[[Tensor, Tensor, int], Tensor]
    start: int = 0
    step_scores: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor] | None = None
    temperature: float = 1.0


#: What a scheme adds to attention. A tensor is a dense bias.
ScoreTerm = Tensor | Lookup | Far | Term


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor | None = None,
    *,
    bias: BiasFunction | None = None,
    weights: Sequence[Tensor] = (),
    causal: bool = False,
    mask: Tensor | None = None,
    documents: Tensor | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    q_positions: Tensor | None = None,
    q_documents: Tensor | None = None,
    window: int | None = None,
    dense_bias: Tensor | None = None,
    lookups: Sequence[Lookup] = (),
    far: Far | None = None,
    terms: Sequence[ScoreTerm] = (),
) -> Tensor:
    """`softmax(q·kᵀ · scale + bias) · v`. See `Encoding.attend` for the arguments that both have.

    Here `bias` is a **function** of the distance. The **tensor** that `Encoding.attend` calls `bias` is `dense_bias`.

    Args:
        bias: a function like `RelativeBias.at`.
        weights: every tensor that `bias` reads and that needs a gradient.
        dense_bias: floats to add to the scores.
        terms: what `Encoding.score_terms` returns: any dense biases, `Lookup`s and `Product`s, and at most one `Far`.

    Examples:
        >>> q, v = torch.zeros(1, 1, 2, 1), torch.eye(2)[None, None]
        >>> attend(q, q, v, bias=lambda distances, dtype: distances[None].to(dtype))[0, 0, 0]
        tensor([0.2689, 0.7311])
        >>> attend(q, q, v, dense_bias=torch.tensor([0.0, 1.0]))[0, 0, 0]
        tensor([0.2689, 0.7311])
    """
    if bias is not None or dense_bias is not None or lookups or far is not None:
        terms = [*terms, *_as_terms(bias, weights, dense_bias, lookups, far)]
    if len(terms) == 1 and type(terms[0]) is Formula and type(dropout) is float and not dropout:
        is_bare = window is None and positions is q_positions is mask is documents is q_documents is None
        if is_bare and (found := bias_cache.shortcut(q, k, v, terms[0], causal, scale)) is not None:
            return found
    has_distances = window is not None or any(map(_uses_positions, terms))
    is_aligned = checks.flag("causal", causal) or has_distances or documents is not None
    queries, keys = _check_shapes(q, k, v)
    if (q.dtype != k.dtype or q.dtype != v.dtype) and autocast_dtype(q) is None:
        raise TypeError(f"q, k and v must have one dtype, but got {q.dtype}, {k.dtype} and {v.dtype}")
    shift, by_position = keys - queries, q_positions is not None
    if is_aligned and not by_position and queries > keys:
        raise ValueError(
            f"the queries are the last of the keys, but there are {queries} queries and {keys} keys; pass q_positions "
            "to say where they stand, or for cross-attention no causal, window, documents or relative bias"
        )
    if positions is not None:
        positions = _each("positions", "key", checks.positions(positions), k)
    if q_positions is not None:
        q_positions = _each("q_positions", "query", checks.positions(q_positions, "q_positions"), q)
        positions = torch.arange(keys, device=k.device)[None] if positions is None else positions
    elif positions is not None:
        q_positions = positions[:, shift:]
    if documents is not None:
        documents = _each("documents", "key", checks.integers("documents", documents), k)
    if q_documents is not None:
        if documents is None:
            raise ValueError("q_documents needs documents, the id of each key, to be compared with")
        q_documents = _each("q_documents", "query", checks.integers("q_documents", q_documents), q)
    elif documents is not None and positions is not None and q_positions is not None and by_position:
        q_documents = _documents_at(q_positions, positions, documents)
    elif documents is not None:
        q_documents = documents[:, shift:]
    if not has_distances and not (causal and by_position):
        q_positions, positions, by_position = None, None, False
    window = None if window is None else checks.integer("window", window, 1)
    allowed = None if mask is None else _four_axes(mask, q, k)
    call = Call(
        q,
        k,
        v,
        Positions(shift, q_positions, positions),
        Mask(causal, by_position, window, allowed=allowed, q_documents=q_documents, k_documents=documents),
        (),
        None if scale is None else checks.number("scale", scale),
        checks.probability("dropout", dropout) if dropout != 0 else 0.0,
    )
    call.terms, far = _checked_terms(terms, call)
    if far is None:
        return route.attend(call).out
    distance, start = checks.integer("far.distance", far.distance, 1), checks.integer("far.start", far.start, 0)
    temperature = checks.number("far.temperature", far.temperature, above=0)
    if temperature != 1 and not all(type(term) is Dense for term in call.terms):
        raise ValueError("far keys at a temperature take no other scheme's terms; pass a bias as a tensor, or use 1")
    if far.step_scores is not None and capped.is_long_step(call, distance, start):
        return capped.step(call, distance, far.step_scores, temperature)
    return capped.attend(call, distance, far.move, start, temperature)


def _as_terms(
    bias: BiasFunction | None,
    weights: Sequence[Tensor],
    dense_bias: Tensor | None,
    lookups: Iterable[Lookup],
    far: Far | None,
) -> list[ScoreTerm]:
    if bias is not None and not callable(bias):
        raise TypeError(
            f"the bias of functional.attend is a function of (distances, dtype), but got {checks.describe(bias)}; "
            "pass a tensor as dense_bias"
        )
    terms: list[ScoreTerm] = [] if bias is None else [Formula(bias, listed=list(weights))]
    if dense_bias is not None:
        terms.append(checks.tensor("bias", dense_bias))
    for lookup in [lookups] if isinstance(lookups, Lookup) else checks.sequence("lookups", lookups):
        if not isinstance(lookup, Lookup):
            raise TypeError(f"each of lookups must be a posenc.functional.Lookup, but got {checks.describe(lookup)}")
        terms.append(lookup)
    return terms if far is None else [*terms, far]


def _uses_positions(term: ScoreTerm) -> bool:
    if isinstance(term, Term):
        return term.uses_positions
    return isinstance(term, Far) or (isinstance(term, Lookup) and term.k_coordinates is None)


def _checked_terms(terms: Sequence[ScoreTerm], call: Call) -> tuple[tuple[Term, ...], Far | None]:
    checked: list[Term] = []
    lookups, far = [], None
    for term in terms:
        if isinstance(term, Term):
            checked.append(term.checked(call))
        elif isinstance(term, Tensor):
            checked.append(Dense(broadcast_bias(term, call.q, call.k)))
        elif isinstance(term, Lookup):
            lookups.append(term)
        elif not isinstance(term, Far):
            raise TypeError(f"a term must be a tensor, a Lookup, a Product or a Far, but got {checks.describe(term)}")
        elif far is not None:
            raise ValueError("attend got two rules for far keys, as from ReRoPE and SelfExtend; keep one")
        else:
            far = term
    if lookups:
        checked.append(checked_lookups(lookups, call))
    return tuple(checked), far


def _each(name: str, token: str, values: Tensor, x: Tensor) -> Tensor:
    return one_for_each(f"{name} (one for each {token})", values, x)


def _documents_at(q_positions: Tensor, positions: Tensor, documents: Tensor) -> Tensor:
    """A query is in the document of the key at its position. The last keys come first, since positions may restart."""
    queries, keys = q_positions.shape[1], positions.shape[1]
    if keys == 0:
        return documents.new_zeros(1, queries)
    own, count = masks.keys_at(q_positions, positions)
    if queries <= keys:
        are_last = (positions[:, keys - queries :] == q_positions).all(1, keepdim=True)
        own = torch.where(are_last, torch.arange(keys - queries, keys, device=own.device), own)
        count = count.masked_fill(are_last, 1)
    message = "not exactly one key stands at a query's position, so its document is unknown; pass q_documents"
    if not all_true(count == 1, message):
        raise ValueError(message)
    rows = max(len(own), len(documents))
    return documents.expand(rows, -1).gather(1, own.expand(rows, -1))


def broadcast_bias(bias: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """Check a dense bias against the queries and keys, and give it the four axes of their scores."""
    if checks.tensor("bias", bias).dtype == torch.bool:
        raise TypeError("bias must be floats to add to the scores, but has dtype torch.bool; pass it as mask")
    shape = *q.shape[:3], k.shape[2]
    full = checks.floats("bias", bias)[(None,) * (4 - bias.ndim)]
    if full.ndim != 4 or any(size != 1 and size != wanted for size, wanted in zip(full.shape, shape, strict=True)):
        raise ValueError(
            f"bias has shape {tuple(bias.shape)}, which does not broadcast to (batch, heads, queries, keys) = {shape}; "
            "a (batch, keys) bias is bias[:, None, None]"
        )
    return full.to(q.device).expand(-1, -1, -1, shape[3])


def _check_shapes(q: Tensor, k: Tensor, v: Tensor) -> tuple[int, int]:
    """It returns the numbers of queries and keys."""
    a, b, c = checks.floats("q", q).shape, checks.floats("k", k).shape, checks.floats("v", v).shape
    if not len(a) == len(b) == len(c) == 4:
        problem = "each must be (batch, heads, seq, head_dim)"
    elif a[0] != b[0] or a[3] != b[3]:
        problem = "q and k must have the same batch and head_dim"
    elif b[0] != c[0] or b[1] != c[1] or b[2] != c[2]:
        problem = "k and v must have the same batch, heads and seq"
    elif b[1] == 0 or a[1] == 0 or a[1] % b[1]:
        problem = "the heads of q (axis 1) must be a multiple of those of k"
    else:
        return a[2], b[2]
    raise ValueError(f"q, k and v have shapes {tuple(a)}, {tuple(b)} and {tuple(c)}; {problem}")


def _four_axes(mask: Tensor, q: Tensor, k: Tensor) -> Tensor:
    if checks.tensor("mask", mask).dtype != torch.bool:
        raise TypeError(
            f"mask must be boolean, True where attention is allowed, but has dtype {mask.dtype}; "
            "use mask.bool() for a tokenizer's mask, and pass an additive one as bias"
        )
    full, keys = mask, k.shape[2]
    if mask.ndim in (1, 2):
        full = mask[None, None, None] if mask.ndim == 1 else mask[:, None, None]
    if (
        full.ndim != 4
        or full.shape[3] != keys
        or any(full.shape[i] != 1 and full.shape[i] != q.shape[i] for i in range(3))
    ):
        raise ValueError(
            f"mask has shape {tuple(mask.shape)}, but must be (batch, keys) = {(q.shape[0], keys)} or (batch, heads, "
            f"queries, keys) = {(*q.shape[:3], keys)}, with 1 for a shared axis; "
            "a (queries, keys) mask is mask[None, None]"
        )
    return full.to(q.device)
