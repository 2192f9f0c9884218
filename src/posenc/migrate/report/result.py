"""What `audit` and `replace` return."""

from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor, nn

from posenc import Encoding
from posenc.migrate.report.page import as_html
from posenc.migrate.report.problems import Problem
from posenc.migrate.report.text import as_text

Kind = Literal["sinusoid", "learned", "posenc", "unexplained"]
LayerKind = Literal["none", "rotary", "alibi", "bias", "unexplained"]
Verdict = Literal["sound", "faulty", "unchecked"]


@dataclass(frozen=True)
class Convention:
    """A sinusoid's options, as `Sinusoidal` names them. `axis` is that of the input along which it counts, if any."""

    dim: int
    base: float
    layout: str
    freq_shift: float
    start: int
    input_scale: float
    axis: int | None
    dropout: float

    def __str__(self) -> str:
        parts = [f"width {self.dim}", f"base {self.base:g}", self.layout]
        parts += [f"freq_shift {self.freq_shift:g}"] * bool(self.freq_shift)
        parts += [f"from position {self.start}"] + [f"along axis {self.axis}"] * (self.axis is not None)
        parts += [f"input times {self.input_scale:.4g}"] * (self.input_scale != 1)
        return ", ".join(parts + [f"dropout {self.dropout:g}"] * bool(self.dropout))


@dataclass(frozen=True)
class Finding:
    """One position module, or a table that a larger module adds by itself.

    Attributes:
        path: as in `model.named_modules()`, or for a table as in `model.state_dict()`.
        kind: `"sinusoid"`, `"learned"`, `"posenc"` or `"unexplained"`.
        problems: the codes of its faults.
        replacement: the module that `replace` puts in its place; None unless it is a sound sinusoid.
        python: an expression for a module with the same call, which loads its checkpoints; for a faulty one, what was
            meant; for a bare sinusoid, its table.
        error: its largest difference from the exact formula, up to its limit or 8,192 positions.
        max_length: the longest input that it takes; None if no limit was found.
        checkpoint_bytes: what it adds to a state dict.
        notes: what it does, why it is unexplained, and what a replacement would lack.
        details: more about some of its problems, such as the formula that its frequencies do follow.
        sample: for `posenc.plot.show`, the first rows of its table, or the module itself if it is posenc's.
        line: the file and line that adds its table, if one does.
    """

    path: str
    class_name: str
    kind: Kind
    problems: tuple[Problem, ...] = ()
    replacement: nn.Module | None = field(default=None, repr=False, compare=False)
    python: str | None = None
    convention: Convention | None = None
    error: float | None = None
    max_length: int | None = None
    checkpoint_bytes: int = 0
    notes: tuple[str, ...] = ()
    details: dict[Problem, str] = field(default_factory=dict, hash=False)
    sample: Tensor | nn.Module | None = field(default=None, repr=False, compare=False)
    line: str = ""


@dataclass(frozen=True)
class Layer:
    """What one self-attention does with positions. A table that is added before it is a `Finding`.

    Attributes:
        path: of the innermost module round its softmax.
        kind: `"none"`, `"rotary"`, `"alibi"`, `"bias"` or `"unexplained"`.
        encoding: a scheme that does the same to the projected queries and keys, if one does.
        problems: the codes of its faults.
        details: the evidence for each.
        doubt: why it is unchecked, and what would let it be checked; empty if it is checked.
        grid: for a rotation by row and column, the order in which the tokens fill the grid.
        line: the file and line where it applies positions, or else that of its softmax.
        scores: those of one query and one key at each two positions, in the first head; NaN where masked.
        expected: what they should be, if that is known.
    """

    path: str
    kind: LayerKind
    encoding: Encoding | None = field(default=None, compare=False)
    problems: tuple[Problem, ...] = ()
    details: dict[Problem, str] = field(default_factory=dict, hash=False)
    doubt: str = ""
    grid: str = ""
    line: str = ""
    scores: Tensor | None = field(default=None, repr=False, compare=False)
    expected: Tensor | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True, repr=False)
class Audit:
    """Print it, or leave it as the last line of a notebook cell.

    Attributes:
        findings: one for each module or table that adds positions, in the model's order.
        model_problems: faults that only the model as a whole shows, each with how it showed.
        replaced: the paths that `replace` has changed.
        layers: one for each self-attention, in the order in which they ran.
        doubts: what could not be checked of the model as a whole, and what would let it be.
    """

    findings: tuple[Finding, ...]
    model_problems: dict[Problem, str] = field(default_factory=dict, hash=False)
    replaced: tuple[str, ...] = ()
    layers: tuple[Layer, ...] = ()
    doubts: tuple[str, ...] = ()

    @property
    def problems(self) -> tuple[Problem, ...]:
        """The codes of all findings, all layers and the model as a whole, each once."""
        found = [problem for finding in self.findings for problem in finding.problems]
        found += [problem for layer in self.layers for problem in layer.problems]
        return tuple(dict.fromkeys([*found, *self.model_problems]))

    @property
    def verdict(self) -> Verdict:
        """`"faulty"` if there are problems, `"sound"` if all that matters was read, and otherwise `"unchecked"`."""
        if self.problems:
            return "faulty"
        is_unexplained = any(finding.kind == "unexplained" for finding in self.findings)
        return "unchecked" if is_unexplained or self.doubts or any(layer.doubt for layer in self.layers) else "sound"

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_html(self)
