"""From what reached one softmax to what the layer is: a scheme, a fault, or unexplained."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from posenc import ALiBi, Compose, Encoding, RelativeBias, Rotary
from posenc.functional import PairLayout
from posenc.identify import rounding_of, tolerance
from posenc.migrate.fit import bias, rotation
from posenc.migrate.fit.grid import MOST_PREFIX_TOKENS, Grid, fit_grid
from posenc.migrate.fit.rotation import Rotation
from posenc.migrate.probe.attention import Survey, is_flat, squared, varies, visible
from posenc.migrate.record.events import Arranged, Attention, Site
from posenc.migrate.report.problems import Problem
from posenc.migrate.report.result import LayerKind

FEWEST_TOKENS = 4
_CLEAR_ERROR = 0.02  # in a score, as a share of its largest possible value; float32 angles stay below it
_CONFIRM = "pass reference= the scheme that is meant"
#: Bases that are far more often the usual one under a wrong exponent.
_DOUBLED, _HALVED = 1e8, 100.0


@dataclass
class Reading:
    """What is known of a layer.

    Attributes:
        seen: its short probe, without the unused slots of a cache.
        turning: its rotation as attention sees it. `rotary` is that as it applies to the projections.
        details: the evidence for each of its faults.
        doubt: why it could not be read.
        far: the length of the long probe, and its rotation there if it is one.
        question: what only a reference can settle.
    """

    attention: Attention
    seen: Arranged | None = None
    heads: int = 1
    turning: Rotation | None = None
    rotary: Rotary | None = None
    grid: Grid | None = None
    bias: RelativeBias | None = None
    details: dict[Problem, str] = field(default_factory=dict)
    doubt: str = ""
    question: str = ""
    is_turned: bool = False
    is_biased: bool = False
    follows_length: bool = False
    far: tuple[int, Rotation | None] = (0, None)
    expected: Encoding | None = None  # the reference's, where it differs

    @property
    def kind(self) -> LayerKind:
        if self.doubt:
            return "unexplained"
        if self.is_turned:
            return "rotary"
        return "alibi" if isinstance(self.bias, ALiBi) else "bias" if self.is_biased else "none"

    @property
    def encoding(self) -> Encoding | None:
        rotary = self.grid.rotary if self.grid else self.rotary
        if self.doubt or (self.is_turned and rotary is None):
            return None
        return Compose(rotary, self.bias) if rotary and self.bias else rotary or self.bias

    @property
    def sees_all(self) -> bool:
        return self.seen is not None and bool(visible(self.seen.scores).all())

    @property
    def sites(self) -> list[Site]:
        """Those that put positions into it, by their lines."""
        sites = self.attention.sites | self.attention.earlier_sites
        found = [site for site in sites if site.turns or (site.kind == "bias" and self.is_biased)]
        return sorted(found, key=lambda site: (not site.turns, site.line))


def read_layers(survey: Survey, attentions: list[Attention], stated: Collection[float]) -> list[Reading]:
    """`attentions` are those of the short probe, and `stated` the numbers among the model's settings."""
    longer = survey.long.attentions if survey.long else []
    is_matched = [each.identity for each in longer] == [each.identity for each in attentions]
    readings: list[Reading] = []
    for attention, long in zip(attentions, longer if is_matched else attentions, strict=True):
        reading = Reading(attention)
        if attention.arranged is None:
            reading.doubt = "its scores are not one product of queries and keys, as when distances are capped"
        else:
            _Reader(reading, long, survey.example.rows, readings, stated).read()
        readings.append(reading)
    return readings


def numbers_in(model: nn.Module) -> set[float]:
    """Those in its modules' attributes, and in their configs."""

    def within(value: Any, depth: int) -> Iterator[float]:
        if type(value) in (int, float):
            yield value
        elif depth and not isinstance(value, (Tensor, nn.Module, type)) and not callable(value):
            for inner in (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values():
                yield from within(inner, depth - 1)

    values = {id(value): value for module in model.modules() for value in vars(module).values()}
    return {number for value in values.values() for number in within(value, 3)}


class _Reader:
    def __init__(
        self, reading: Reading, long: Attention, rows: int, earlier: list[Reading], stated: Collection[float]
    ) -> None:
        attention = reading.attention
        assert attention.arranged is not None
        self.reading, self.earlier, self.stated = reading, earlier, stated
        reading.seen = self.short = squared(attention.arranged)
        self.long = self.short if long is attention else long.arranged
        self.rows = 1 if len(self.short.q) % rows else rows
        reading.heads = len(self.short.q) // self.rows
        _, self.length, self.head_dim = self.short.q.shape
        self.turns = [site for site in attention.sites if site.turns]
        dtypes = [attention.dtype, *(rounding_of(site.operand.real) for site in self.turns)]
        self.dtype = max(dtypes, key=tolerance)

    def read(self) -> None:
        if self.length < FEWEST_TOKENS:
            self.reading.doubt = (
                f"it saw {self.length} token{'s' * (self.length > 1)} at once; give an example of at least "
                f"{FEWEST_TOKENS}, or for a model that takes one token a call, pass run= its decoding loop"
            )
        elif not all(x.isfinite().all() for x in self.short[:2]):
            self.reading.doubt = "its queries or keys are not finite"
        else:
            self.read_rotation()
            self.read_bias()

    def read_rotation(self) -> None:
        reading, (q, k, _) = self.reading, self.short
        moved = [varies(x, self.dtype) for x in (q, k)]
        before = [site for site in reading.attention.earlier_sites if site.turns and self.counts_tokens(site)]
        if len(before) > 1 or any(site.operand.is_complex() for site in before):
            reading.is_turned = True
            reading.details["not_relative"] = "the input is turned before the projections, which then mix the pairs"
        elif any(moved):
            reading.is_turned = True
            self.read_motion(moved)
        elif self.turns:
            rows = q.unflatten(0, (self.rows, -1)).transpose(0, 1).flatten(2)
            axis = "rows of the batch" if varies(rows, self.dtype) else "heads"
            reading.is_turned = True
            reading.details["wrong_axis"] = f"the rotation counts the {axis}, and turns all tokens alike"

    def counts_tokens(self, site: Site) -> bool:
        """Whether it holds one wave for each channel along the whole sequence, as that of a grid does not."""
        is_long = any(site.operand.shape[axis] >= self.length - MOST_PREFIX_TOKENS for axis in site.varied_axes)
        return is_long and site.is_waves

    def read_motion(self, moved: list[bool]) -> None:
        reading, (q, k, _) = self.reading, self.short
        k = k[:, -self.length :]
        if k.shape[1] < self.length:
            reading.doubt = "it has fewer keys than queries"
            return
        pairs = rotation.find_pairs(torch.cat((q, k)), self.dtype)
        turning = pairs and rotation.measure(torch.cat((q, k)), pairs, self.dtype)
        if turning:
            self.read_frequencies(turning)
            return
        if pairs and (grid := fit_grid(torch.cat((q, k)), pairs, self.dtype)):
            reading.grid = grid
            return
        # A class token may stand outside the rotation, and a temperature may follow the position.
        tails = q[:, self.length // 3 :], k[:, self.length // 3 :]
        errors = [rotation.distance_error(*each) for each in (tails, [x / x.norm(dim=-1, keepdim=True) for x in tails])]
        is_wrong = min(float(error.max()) for error in errors) > max(_CLEAR_ERROR, 6 * tolerance(self.dtype))
        if is_wrong and self.short.k.shape[1] > self.length:
            reading.doubt = "it has more keys than queries, and they are no one run of tokens"
        elif is_wrong and self.turns and all(map(self.counts_tokens, self.turns)):
            reading.details["not_relative"] = self.why_not_relative(moved, pairs is not None)
        elif is_wrong:
            reading.doubt = "its queries and keys change with position, but not along one axis, as on a grid"
        else:
            reading.doubt = "its scores follow distance, but not by one steady rotation of every head and token"

    def why_not_relative(self, moved: list[bool], keeps_pairs: bool) -> str:
        q, k = self.short.q, self.short.k[:, -self.length :]
        scores = (q @ k.mT).diagonal(-3, 1, 2)
        group = int((scores.amax(1) - scores.amin(1)).argmax())
        first, second = sorted(int(index) for index in (scores[group].argmin(), scores[group].argmax()))
        found = (
            f"one query and key score {scores[group, first]:.3g} at positions {first + 3} and {first}, "
            f"but {scores[group, second]:.3g} at {second + 3} and {second}"
        )
        if not all(moved):
            return f"{found}; only the {'queries' if moved[0] else 'keys'} are turned"
        if keeps_pairs:
            return f"{found}; queries and keys are turned by different angles"
        return f"{found}; no pair of channels keeps its length, as each would in a rotation"

    def read_frequencies(self, turning: Rotation) -> None:
        reading = self.reading
        if self.long is None:
            reading.doubt = f"it is a rotation on {self.length} tokens, and something else on more"
            return
        turning = self.refined(turning, self.long)
        layout, gain = self.layout_and_gain(turning)
        found = self.like_earlier(turning, layout, gain) or rotation.as_rotary(turning, self.head_dim, layout, gain)
        reading.turning, reading.rotary, has_formula = found
        base = reading.rotary.base if has_formula and reading.rotary.base not in self.stated else None
        if slip := rotation.slip(turning):
            reading.details["wrong_frequencies"] = slip
        elif base == _DOUBLED:
            reading.details["wrong_frequencies"] = "they are those of base 10000 with the exponent 4k/d, and not 2k/d"
        elif base == _HALVED:
            reading.question = f"base 100 is also what base 10000 gives if the exponent is k/d and not 2k/d; {_CONFIRM}"
        elif not has_formula:
            reading.question = f"its frequencies follow no formula that posenc knows; {_CONFIRM}"

    def refined(self, turning: Rotation, long: Arranged) -> Rotation:
        """The long probe measures the slow pairs better, if it shows the same rotation."""
        reading, length = self.reading, long.q.shape[1]
        vectors = torch.cat((long.q, long.k[:, -length:]))
        better = rotation.measure(vectors, turning.pairs, self.dtype)
        reading.far = length, better
        if (merged := rotation.first_merge(vectors)) is not None:
            reading.details["merged_positions"] = f"positions {merged} and {merged + 1} are turned alike"
        elif better and ((better.frequencies - turning.frequencies).abs() <= better.errors + turning.errors).all():
            return better
        else:
            reading.follows_length = True
            reading.question = f"it turns otherwise on {length} tokens than on {self.length}; {_CONFIRM}"
        return turning

    def layout_and_gain(self, turning: Rotation) -> tuple[PairLayout, float]:
        """Those by which the first query and key follow from their projections."""
        vectors = [each.vector for each in self.reading.attention.projections if each.vector is not None]
        query, key = (rotation.source_of(x[0, -self.length], turning, vectors) for x in self.short[:2])
        gain = max((float(site.operand.abs().max()) for site in self.turns if self.counts_tokens(site)), default=1.0)
        if query and key and query.position != key.position:
            evidence = f"the first query is turned to position {query.position}, and its own key to {key.position}"
            self.reading.details["not_relative"] = evidence
        elif query and key and turning.trimmed().pairs.width == self.head_dim and key.scale > 1.01 * gain:
            # The factor may follow the rotation, and the queries may have the softmax's scale already.
            ratios = (query.scale / key.scale * root for root in (1, self.head_dim**0.5))
            gain = key.scale if any(abs(ratio - 1) < 2 * tolerance(self.dtype, 64) for ratio in ratios) else gain
        return key.layout if key else turning.pairs.layout, gain

    def like_earlier(self, turning: Rotation, layout: str, gain: float) -> tuple[Rotation, Rotary, bool] | None:
        """Most layers equal an earlier one, which spares the search for a formula."""
        for other in self.earlier:
            if other.turning is None or other.rotary is None or other.rotary.head_dim != self.head_dim:
                continue
            mine = turning if turning.pairs == other.turning.pairs else turning.trimmed()
            is_alike = mine.pairs == other.turning.pairs and mine.direction == other.rotary.direction
            is_alike &= layout == other.rotary.layout
            has_gain = abs(gain / other.rotary.attention_factor - 1) <= 2 * tolerance(self.dtype, 16)
            if is_alike and has_gain and rotation.fits(mine, other.rotary):
                return mine, other.rotary, other.rotary.get_options()["frequencies"] is None
        return None

    def read_bias(self) -> None:
        reading, attention = self.reading, self.reading.attention
        sites = [site for site in attention.sites if site.kind == "bias"]
        scores = (self.long or self.short).scores
        if is_flat(scores) and is_flat(self.short.scores):
            if any(site.is_trainable and site.operand.shape[-1] >= self.length for site in sites):
                reading.doubt = "its learned bias is still the same at every distance; load or randomise its weights"
            return
        reading.is_biased = True
        dtype = max((attention.dtype, *(site.operand.dtype for site in sites)), key=tolerance)
        if attention.has_content_term:
            reading.doubt = "its scores have a term that depends on both content and position"
        elif scores.shape[1] != scores.shape[2]:
            reading.doubt = "it has a bias, and other keys than queries; give an example without a cache"
        elif (found := bias.by_distance(scores[: reading.heads], dtype)) is None:
            reading.doubt = "its bias is no function of the distance along one axis, as on a grid"
        else:
            reading.bias = bias.as_scheme(found)
            if not any(site.weights for site in sites) and (side := bias.rising_side(found)):
                end = 0 if side == "behind" else -1
                reading.details["one_sided_bias"] = (
                    f"a key {abs(int(found.distances[end]))} places {side} gets {found.values[:, end].max():+.3g}"
                )
