"""Where a port first places tokens otherwise than the model, or the scheme, that it should equal."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from posenc import Additive, CappedRotary, Compose, Encoding, RelativeBias, Rotary, RotaryBase, Sinusoidal
from posenc.identify import noise, tolerance
from posenc.migrate.fit import rotation
from posenc.migrate.fit.layers import Reading
from posenc.migrate.fit.sites import adds_a_table, rows_of
from posenc.migrate.probe.attention import SHORT, Survey, squared, visible
from posenc.migrate.record.events import Arranged
from posenc.migrate.record.flow import Trace
from posenc.migrate.verify.outcome import Outcome

_SAME = 1e-3  # as a share of the largest value; two implementations round differently
_NOT_POSITIONS = "compare their weights, masks and softmax scales"


class Side(NamedTuple):
    """One of the two models. `real` is its run on the example, with its own weights."""

    survey: Survey
    readings: Sequence[Reading]
    real: Trace


def compare_with_scheme(survey: Survey, readings: Sequence[Reading], scheme: Encoding) -> Outcome:
    parts = list(scheme.parts) if isinstance(scheme, Compose) else [scheme]
    parts = [part.rotary if isinstance(part, CappedRotary) else part for part in parts]
    known = (Additive, RotaryBase, RelativeBias)
    if any(part.axes or not (isinstance(part, known) or type(part) is Encoding) for part in parts):
        return Outcome(doubt=f"{scheme!r} is no table, rotation or bias along one axis; pass reference= a model")
    rotary = next((part for part in parts if isinstance(part, RotaryBase)), None)
    bias = next((part for part in parts if isinstance(part, RelativeBias)), None)
    table = next((part for part in parts if isinstance(part, Additive)), None)
    if any(reading.grid for reading in readings):
        return Outcome(doubt="it turns by row and column, which no scheme alone describes; pass reference= a model")
    for reading in filter(_is_readable, readings):
        reasons = [*_of_rotation(reading, rotary), *_of_order(reading.rotary, rotary)]
        _settle(reading, [*reasons, *_of_bias(reading, bias, has_weights=False)], scheme)
    here = _table(survey)
    if table is not None and not isinstance(table, Sinusoidal) and here is not None:
        return Outcome()  # its weights need not be the model's
    there = None if table is None else table.table(1 if here is None else len(here)).detach().cpu()
    return Outcome(_of_tables(here, there, is_formula=True))


def compare_with_model(here: Side, there: Side) -> Outcome:
    counts = [len(each) for side in (here, there) for each in (side.readings, side.real.attentions)]
    if len(set(counts)) > 1:
        return Outcome(
            doubt=f"it has {counts[0]} self-attentions and the reference {counts[2]}, so they cannot be matched; "
            "pass reference= a scheme"
        )
    tables = _table(here.survey), _table(there.survey)
    is_formula = any(site.is_waves for side in (here, there) for site in side.survey.short.sites if adds_a_table(site))
    problem, doubt, causes = _of_tables(*tables, is_formula), "", []
    for ours, theirs, *calls in zip(
        here.readings, there.readings, here.real.attentions, there.real.attentions, strict=True
    ):
        name = ours.attention.path or "the model"
        if not _is_readable(ours):
            causes.append("unread")
            if ours.grid and not _is_same_grid(ours, theirs, *(call.arranged for call in calls)):
                doubt = doubt or f"{name} turns by row and column, and attends otherwise than the reference"
            continue
        if not _is_readable(theirs) or not all(call.arranged for call in calls):
            doubt = doubt or f"the reference's layer for {name} could not be read; audit the reference alone to see why"
            continue
        reasons = [*_of_rotation(ours, theirs.rotary, theirs), *_of_bias(ours, theirs.bias, has_weights=True)]
        mine, other = (squared(call.arranged) for call in calls)  # type: ignore[arg-type]
        dtype = max((call.dtype for call in calls), key=tolerance)
        if _attends_alike(mine, other, dtype):  # so the softmax's scale makes up for any other factor
            reasons = [reason for reason in reasons if not reason.startswith("attention factor")]
        else:
            found = _of_weights(ours, theirs, mine, other, dtype, is_comparable=not causes or "order" in causes)
            causes += ["order"] * bool(found) + ["other"]
            reasons += found
            if len(causes) == 1 and not reasons and not problem:
                doubt = f"{name} places tokens as the reference does, but attends otherwise; {_NOT_POSITIONS}"
        _settle(ours, reasons, theirs.encoding or Encoding())
    return Outcome(problem, doubt)


def _is_same_grid(ours: Reading, theirs: Reading, mine: Arranged | None, other: Arranged | None) -> bool:
    dtype = max(ours.attention.dtype, theirs.attention.dtype, key=tolerance)
    return mine is not None and other is not None and _attends_alike(mine, other, dtype)


def _is_readable(reading: Reading) -> bool:
    return not reading.doubt and (reading.rotary is not None or not reading.is_turned)


def _settle(reading: Reading, reasons: list[str], expected: Encoding) -> None:
    reading.question = reading.question if reading.far[1] is None and not reasons else ""
    if reasons:
        reading.details["differs"], reading.expected = "; ".join(reasons), expected
    else:
        reading.details.pop("wrong_frequencies", None)  # they are meant


def _of_rotation(reading: Reading, there: RotaryBase | None, other: Reading | None = None) -> Iterator[str]:
    """What no order of the weights could make up for."""
    here, turning = reading.rotary, reading.turning
    if here is None or there is None or turning is None:
        if (here is None) != (there is None):
            yield "it rotates here, and not there" if there is None else "it rotates there, and not here"
        return
    if here.rotary_dim != there.rotary_dim:
        speeds, exact = (each.frequencies(SHORT).cpu() for each in (here, there))
        is_padded = torch.equal(speeds[speeds > 0].float(), exact[exact > 0].float()) and here.layout == "interleaved"
        if not is_padded:
            yield f"{here.rotary_dim} channels turn here, {there.rotary_dim} there"
        return
    if other and other.turning:
        turning = rotation.Rotation(turning.pairs, turning.frequencies, turning.errors + other.turning.errors)
    if not rotation.fits(turning, there, SHORT):
        yield _of_frequencies(here, there)
    elif _differs_when_long(reading, there, other):
        yield f"the frequencies agree on {SHORT} tokens, but not on {reading.far[0]}"
    if abs(here.attention_factor / there.attention_factor - 1) > 2 * tolerance(reading.attention.dtype, 64):
        yield f"attention factor {here.attention_factor:.4g} here, {there.attention_factor:.4g} there"


def _differs_when_long(reading: Reading, there: RotaryBase, other: Reading | None) -> bool:
    length, ours = reading.far
    if other is None:
        if ours is None or not reading.turning:
            return reading.follows_length
        return not any(rotation.fits(each, there, length) for each in (ours, ours.trimmed()))
    theirs = other.far[1]
    if (
        ours is None
        or theirs is None
        or length != other.far[0]
        or not (reading.follows_length and other.follows_length)
    ):
        return reading.follows_length != other.follows_length
    return bool(((ours.frequencies.abs() - theirs.frequencies.abs()).abs() > ours.errors + theirs.errors).any())


def _of_frequencies(here: Rotary, there: RotaryBase) -> str:
    if isinstance(there, Rotary) and all(each.get_options()["frequencies"] is None for each in (here, there)):
        reasons = [f"base {here.base:.10g} here, {there.base:.10g} there"] * (here.base != there.base)
        if here.scaling != there.scaling:
            reasons.append(f"{_rule(here)} here, {_rule(there)} there")
        return "; ".join(reasons)
    ours, theirs = (each.frequencies(SHORT).cpu() for each in (here, there))
    pair = int(((ours - theirs).abs() / theirs.abs().clamp(min=1e-30)).argmax())
    rule = f", under {_rule(there)}" if isinstance(there, Rotary) and there.scaling else ""
    return f"pair {pair} has the frequency {ours[pair]:.4g} here, {theirs[pair]:.4g} there{rule}"


def _rule(rotary: Rotary) -> str:
    if rotary.scaling is None:
        return "no scaling"
    numbers = (getattr(rotary.scaling, name, None) for name in ("fraction", "factor", "original_length"))
    return f"{type(rotary.scaling).__name__}({', '.join(f'{number:.10g}' for number in numbers if number)})"


def _of_order(here: RotaryBase | None, there: RotaryBase | None) -> list[str]:
    if here is None or there is None:
        return []
    reasons = [f"direction {here.direction} here, {there.direction} there"] * (here.direction != there.direction)
    if here.channels != there.channels and all(each.rotary_dim < each.head_dim for each in (here, there)):
        reasons.append(f"the {here.channels} channels turn here, the {there.channels} there")
    if here.layout != there.layout and here.rotary_dim > 2:
        call = _conversion(here, there.layout, here.layout)
        reasons.append(f"layout {here.layout!r} here, {there.layout!r} there; change the layout, or load {call}")
    return reasons


def _conversion(rotary: RotaryBase, source: str, target: str) -> str:
    options = f", rotary_dim={rotary.rotary_dim}" * (rotary.rotary_dim < rotary.head_dim)
    options += ", channels='last'" * (rotary.channels == "last")
    call = f"posenc.functional.convert_layout(weight, {rotary.head_dim}, source={source!r}, target={target!r}{options})"
    return f"{call} for the reference's query and key weights"


def _of_weights(
    ours: Reading, theirs: Reading, mine: Arranged, other: Arranged, dtype: torch.dtype, is_comparable: bool
) -> list[str]:
    """Why the real attention differs, from the first token, which no rotation moves."""
    here, there = ours.rotary, theirs.rotary
    if (
        not (here and there and ours.turning and theirs.turning)
        or ours.turning.pairs.width != theirs.turning.pairs.width
    ):
        return []
    mixed, shuffled = [], False
    for name, x, y in ("queries", mine.q, other.q), ("keys", mine.k, other.k):
        x, y = (each[:, 0] / each[:, 0].norm() for each in (x, y))
        if x.shape != y.shape or not _are_close(ours.turning.pairs.points(x), theirs.turning.pairs.points(y), dtype):
            mixed.append(name)
            shuffled |= _are_close(x.flatten().sort().values, y.flatten().sort().values, dtype)
    if not mixed:
        return [reason for reason in _of_order(here, there) if reason.startswith("direction")]
    if shuffled and (len(mixed) == 1 or not _of_order(here, there)):
        source, target = (there.layout, here.layout)
        remedy = f"load {_conversion(here, source, target)}" if source != target else "load them as they are"
        cause = ", as when they are permuted with the queries' number of heads" * (mixed == ["keys"])
        return [f"the {' and '.join(mixed)} hold the reference's values in another order{cause}; {remedy}"]
    return _of_order(here, there) if shuffled or is_comparable else []


def _attends_alike(mine: Arranged, other: Arranged, dtype: torch.dtype) -> bool:
    if mine.scores.shape != other.scores.shape or not torch.equal(seen := visible(mine.scores), visible(other.scores)):
        return False
    ours, theirs = ((x.scores - x.scores.amax(-1, keepdim=True))[seen] for x in (mine, other))
    return _are_close(ours, theirs, dtype)


def _are_close(x: Tensor, y: Tensor, dtype: torch.dtype) -> bool:
    return x.shape == y.shape and bool((x - y).abs().max() <= max(_SAME, 16 * tolerance(dtype)) * y.abs().max())


def _of_bias(reading: Reading, there: RelativeBias | None, has_weights: bool) -> Iterator[str]:
    here = reading.bias
    if here is None or there is None:
        if (here is None) != (there is None):
            yield "it has a bias here, and none there" if there is None else "it has a bias there, and none here"
        return
    is_learned = next(there.parameters(), None) is not None
    if here.num_heads != there.num_heads or (is_learned and repr(here) != repr(there)):
        yield f"{here!r} here, {there!r} there"
    elif has_weights or not is_learned:
        distances = torch.arange(1 - SHORT, SHORT if reading.sees_all else 1, device="cpu")
        values = (each.at(distances.to(each.default_device), torch.float32).detach().cpu() for each in (here, there))
        ours, theirs = (each - each[:, distances == 0] for each in values)
        if not _are_close(ours, theirs, reading.attention.dtype):
            yield f"{here!r} here, {there!r} there" if repr(here) != repr(there) else "its bias has other values"


def _table(survey: Survey) -> Tensor | None:
    site = next((site for site in survey.short.sites if adds_a_table(site) and site in survey.short.reached), None)
    return None if site is None else rows_of(site)


def _of_tables(here: Tensor | None, there: Tensor | None, is_formula: bool) -> str:
    """Learned tables that share no row are only other weights."""
    if here is None or there is None:
        is_same = here is None and there is None
        return (
            "" if is_same else f"a table is added {'there, and none here' if here is None else 'here, and none there'}"
        )
    rows = min(len(here), len(there))
    allowed = max(noise(here), noise(there))
    ours, theirs = here[:rows].float(), there[:rows].float()
    if ours.shape != theirs.shape:
        return f"the added table is {here.shape[1]} wide here, {there.shape[1]} there"
    if (ours - theirs).abs().max() <= allowed:
        return ""
    for name, first, second in ("here", ours, theirs), ("there", theirs, ours):
        gaps = (second - first[0]).abs().amax(1)
        if gaps.min() <= allowed and gaps.argmin() > 0:
            return f"the added table starts {int(gaps.argmin())} rows later {name}"
    return f"the added tables differ by up to {(ours - theirs).abs().max():.2g}" if is_formula else ""
