"""Watching the user's own decoding loop, in which each query and key shows the position that it was given."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from posenc.identify import noise, tolerance
from posenc.migrate.fit.layers import Reading
from posenc.migrate.fit.sites import adds_a_table
from posenc.migrate.probe.attention import SHORT, Survey, visible
from posenc.migrate.record.events import Arranged, Attention, Site
from posenc.migrate.record.flow import Trace
from posenc.migrate.record.recorder import Recorder
from posenc.migrate.record.sandbox import with_noise
from posenc.migrate.verify.outcome import Outcome

_TABLE_LENGTHS = 509, 251, 61, 31, SHORT
_REACH = 4096  # how far from a query its keys are looked for, beyond twice their number
_SAME_QUERY = 0.03  # a distance between unit vectors that rounding stays below
_NO_STEP = "run= made no call with cached keys, so no decoding was checked; let it generate a few tokens with its cache"


def check_decoding(recorder: Recorder, run: Callable[[], Any], survey: Survey, readings: Sequence[Reading]) -> Outcome:
    names = {name for site in survey.short.sites if site.kind == "table" and site.is_trainable for name in site.weights}
    tables = map(recorder.model.get_parameter, names)
    with with_noise(table for table in tables if table.ndim > 1 and not table.any()):  # or their rows would be equal
        return _check(Recorder(recorder.model, recorder.sandbox.copies_all), run, survey, readings)


def _check(recorder: Recorder, run: Callable[[], Any], survey: Survey, readings: Sequence[Reading]) -> Outcome:
    watch = _Watch(survey, readings, _tables(recorder, survey))
    flow = {"substitute": "dense", "projected": survey.short.projected, "on_attention": watch.see}
    try:
        recorder.drive(run, flow)
    except Exception as error:
        return replace(watch.found, doubt=f"run= raised {type(error).__name__} while it was watched: {error}")
    if not watch.layers:
        return Outcome(doubt="run= did not reach the model's attention; pass a function that calls this very model")
    return watch.found if any(layer.has_stepped for layer in watch.layers.values()) else Outcome(doubt=_NO_STEP)


def _tables(recorder: Recorder, survey: Survey) -> dict[Site, Tensor]:
    """The rows of each added table, as far as the model takes them."""
    if not any(site.kind == "table" and site.operand.ndim > 1 for site in survey.short.sites):
        return {}
    flow = {"substitute": "dense", "on_attention": _forget}
    runs = (recorder.attempt(survey.example.resized(length), flow=flow) for length in _TABLE_LENGTHS)
    found = next(filter(None, runs), None)
    sites = filter(adds_a_table, (found.trace if found else survey.short).sites)
    return {site: _rows(site, survey.example.batch_dim) for site in sites}


def _forget(attention: Attention, trace: Trace) -> None:
    attention.arranged = None


def _rows(site: Site, batch_dim: int | None) -> Tensor:
    """Those that are added to the first row of the batch."""
    table = site.operand[(None,) * (len(site.shape) - site.operand.ndim)]
    table = table.select(batch_dim, 0) if batch_dim is not None and table.ndim == 3 else table
    return table.reshape(-1, table.shape[-1]).float()


@dataclass
class _LayerSteps:
    calls: int = 0
    tokens: int = 0  # that it has been given since its cache was last empty
    slots: int = 0  # how many keys its last call had
    has_stepped: bool = False  # with cached keys, or by reading a longer text again


class _Watch:
    def __init__(self, survey: Survey, readings: Sequence[Reading], tables: dict[Site, Tensor]) -> None:
        self.readings, self.tables, self.batch_dim = readings, tables, survey.example.batch_dim
        self.layers: dict[int, _LayerSteps] = {}
        self.found = Outcome()
        self.earlier: dict[Site, tuple[int, int]] = {}  # for each table, the next row and the keys then

    def see(self, attention: Attention, trace: Trace) -> None:
        call, attention.arranged = attention.arranged, None
        sites, trace.sites = trace.sites, []
        known = [(n, each) for n, each in enumerate(self.readings) if each.attention.identity == attention.identity]
        if call is None or not (known := [(n, each) for n, each in known if each.seen is not None]):
            self.found.doubt = _not_followed(attention)
            return
        first = call.q[0, 0]
        index, reading = min(known, key=lambda item: _unlikeness(first, item[1]))
        call = _unfolded(call, reading)
        layer = self.layers.setdefault(index, _LayerSteps())
        seen = visible(call.scores) & call.k.any(-1)[:, None]
        queries, keys = seen.shape[1], int(seen[:: reading.heads, -1].sum(-1).max())
        has_grown = layer.calls > 0 and call.k.shape[1] == layer.slots + queries
        is_step = keys > queries or has_grown
        layer.has_stepped |= is_step or (layer.calls > 0 and queries > layer.tokens)
        layer.tokens = layer.tokens + queries if is_step and layer.calls else max(queries, keys)
        layer.calls, layer.slots = layer.calls + 1, call.k.shape[1]
        if has_grown and not seen[:, -1, queries:].any() and not reading.details:
            reading.details["cache_positions"] = (
                f"in call {layer.calls} of run, the last query sees only the first {keys} of {layer.slots} keys"
            )
        for site in sites:
            self.see_table(site, queries, int(seen[0, -1].sum()), is_step)
        # Before the last query of a prompt there may be padding, whose queries stand anywhere.
        chosen = {0, queries - 1} if is_step else {queries - 1}
        for group, query in itertools.product(range(0, len(seen), reading.heads), sorted(chosen)):
            slots = seen[group, query].nonzero()[:, 0]
            tokens = layer.tokens - (queries - 1 - query)
            if reading.doubt or reading.details or not len(slots):
                continue
            if reading.grid or _unlikeness(call.q[group, query], reading) > _SAME_QUERY:
                self.found.doubt = _not_followed(attention)
            elif reading.turning and _unlikeness(call.k[group, slots], reading, 1) > _SAME_QUERY:
                self.found.doubt = (
                    "the cache holds keys that were not made under run=, or were changed; fill it in there"
                )
            elif wrong := _misplaced(reading, call, group, query, slots, tokens):
                reading.details["cache_positions"] = f"in call {layer.calls} of run, {wrong}"

    def see_table(self, site: Site, queries: int, keys: int, is_step: bool) -> None:
        place = next((each for each in self.tables if _is_same_table(site, each)), None)
        if place is None or site.kind != "table" or site.operand.shape[-1:] != place.operand.shape[-1:]:
            return
        table = self.tables[place]
        gaps = (table - _rows(site, self.batch_dim)[-1]).abs().amax(1)
        last = int(gaps.argmin())
        following, keys_before = self.earlier.pop(place, (None, 0))
        if gaps[last] > noise(site.operand):  # it is none of the rows that were read
            if is_step and following is not None and following + queries <= len(table) and not self.found.problem:
                self.found.problem = (
                    f"a token that follows position {following - 1} gets a far row of {_table_at(site)}"
                )
            return
        self.earlier[place] = last + 1, keys
        first = last + 1 - queries
        follows_cache = first == keys - queries and keys != keys_before  # as after a draft is rolled back
        if is_step and following is not None and following != first and not follows_cache and not self.found.problem:
            self.found.problem = f"a token that follows position {following - 1} gets row {first} of {_table_at(site)}"


def _is_same_table(site: Site, other: Site) -> bool:
    """A decoding loop may add the table in code of its own."""
    return (site.path, site.line) == (other.path, other.line) or bool(site.makers & other.makers)


def _table_at(site: Site) -> str:
    return f"the table added at {site.line or site.path}"


def _unfolded(call: Arranged, reading: Reading) -> Arranged:
    """To spare a copy of the cache, the heads of a group may pose as further queries of one head."""
    rows = call.q.shape[1]
    queries = next((row for row in range(rows) if _unlikeness(call.q[0, row], reading) > _SAME_QUERY), rows)
    if queries in (0, rows) or rows % queries:
        return call
    q, scores = (x.unflatten(1, (-1, queries)).flatten(0, 1) for x in (call.q, call.scores))
    return Arranged(q, call.k.repeat_interleave(rows // queries, 0), scores)


def _unlikeness(x: Tensor, reading: Reading, side: int = 0) -> float:
    """Of queries, or on side 1 of keys, to the first head's in the probe, by what no rotation changes."""
    assert reading.seen is not None
    first = reading.seen[side][0, -reading.seen.q.shape[1] :][0]
    if x.shape[-1] != len(first):
        return math.inf
    sizes = (reading.turning.pairs.points(each).abs() if reading.turning else each for each in (x, first))
    found, usual = (nn.functional.normalize(each, dim=-1) for each in sizes)
    return float((found - usual).norm(dim=-1).max())


def _not_followed(attention: Attention) -> str:
    return f"under run, the attention of {attention.path or 'the model'} could not be followed"


def _misplaced(reading: Reading, call: Arranged, group: int, query: int, slots: Tensor, tokens: int) -> str:
    """What is wrong with where one query stands to the keys that it sees; empty if nothing is."""
    has_dropped = len(slots) < tokens
    usual = torch.arange(len(slots) - 1, -1, -1, device="cpu")
    if reading.turning is not None and not reading.follows_length:
        distances = _distances(reading, call.q[group, query], call.k[group, slots], tokens)
        if distances is None:
            return "a query and its keys are turned by angles that no distance gives, so by other frequencies"
        ordered = distances.sort(descending=True).values
        # A cache that has dropped keys may keep any of the older ones.
        is_plausible = has_dropped and bool((ordered.diff() < 0).all()) and torch.equal(ordered[-2:], usual[-2:])
        if not (torch.equal(ordered, usual) or torch.equal(distances, slots[-1] - slots) or is_plausible):
            return f"a query sees its keys at the distances {_listed(distances)}, and not {_listed(usual)}"
    if reading.bias is not None:
        found = call.scores[group : group + reading.heads, query, slots].double()
        allowed = 8 * tolerance(reading.attention.dtype, 16) * float(found.abs().max()) + 1e-4
        shifts = range(len(slots) if has_dropped else 1)  # a ring starts anywhere
        for distances in (slots[-1] - slots, *(usual.roll(shift) for shift in shifts)):
            error = found - reading.bias.at(-distances, torch.float64).detach()
            if (error - error[:, :1]).abs().max() <= allowed:
                return ""
        return f"a query's bias on its {len(slots)} keys is not that of the distances {_listed(usual)}"
    return ""


def _distances(reading: Reading, query: Tensor, keys: Tensor, tokens: int) -> Tensor | None:
    """For each key, the distance that explains the angles between its pairs and the query's; None if one has none."""
    assert reading.seen is not None
    assert reading.turning is not None
    pairs, speeds = reading.turning.pairs, reading.turning.frequencies
    turned_query = pairs.points(query) * pairs.points(reading.seen.q[0, 0]).conj_physical()
    turned_keys = pairs.points(keys) * pairs.points(reading.seen.k[0, -reading.seen.q.shape[1]]).conj_physical()
    turns = turned_query * turned_keys.conj_physical()
    reach = 2 * len(keys) + _REACH
    candidates = torch.arange(-reach, reach + 1, device="cpu")
    turns, inverse = (turns / turns.abs()).to(torch.complex64).nan_to_num(0), candidates[None] * -speeds[:, None]
    likeness = (turns @ torch.polar(torch.ones_like(inverse), inverse).to(torch.complex64)).real
    best = (likeness - candidates.abs() * 1e-6).argmax(1)
    rest = (turns * torch.polar(torch.ones_like(inverse), inverse).T[best]).angle().abs()
    allowed = _SAME_QUERY + reading.turning.errors * 4 * (tokens + candidates[best, None].abs())
    return candidates[best] if (rest <= allowed + 16 * tolerance(reading.attention.dtype)).all() else None


def _listed(distances: Tensor) -> str:
    numbers = [str(number) for number in distances.tolist()]
    return ", ".join(numbers if len(numbers) <= 7 else [*numbers[:3], "…", *numbers[-3:]])
