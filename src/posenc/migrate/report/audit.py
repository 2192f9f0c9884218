"""What `audit` and `replace` return, and how it reads in a terminal and a notebook."""

import html
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor, nn

Kind = Literal["sinusoid", "learned", "posenc", "unexplained"]
Problem = Literal["wrong_axis", "constant", "wrong_frequencies", "merged_positions", "order_blind"]

#: For each problem, what it is and how to mend it.
_PROBLEMS: dict[Problem, tuple[str, str]] = {
    "wrong_axis": (
        "The batch is taken for the sequence, so what counts is a token's row and not its place in the text",
        "Count along the sequence: x + pe[:, :x.size(1)] for (batch, seq, dim), or x + pe[:x.size(0), None] for "
        "(seq, batch, dim). Give the attention layers the same batch_first. "
        "If it is the example whose batch is on another axis, pass batch_dim= instead",
    ),
    "constant": (
        "Every position gets the same vector",
        "Take a slice of the table and not one row: pe[:, :x.size(1)], with the colon",
    ),
    "wrong_frequencies": ("The frequencies are not the paper's", "Use the exponent 2k/d for both channels of pair k"),
    "merged_positions": (
        "Positions are counted in a 16-bit float, which cannot tell them apart",
        "Keep positions and angles in float32, and cast only the result",
    ),
    "order_blind": (
        "The model cannot see order: shuffling the tokens only shuffles its output",
        "Add an encoding to the embeddings, or call posenc.attach(model, encoding). If it has one, check that its "
        "attention layers' batch_first fits the input",
    ),
}
_RETRAIN = (
    "A trained model's weights have adapted to these faults, so posenc.replace leaves faulty modules alone. "
    "After mending one, retrain the model."
)
_VERDICTS: dict[Kind, str] = {
    "sinusoid": "a sinusoid",
    "learned": "a learned table, which stays as it is",
    "posenc": "one of posenc's own",
    "unexplained": "unexplained, and left as it is",
}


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
        python: the expression of posenc that equals it in eval mode, or for a faulty one what was meant.
        error: its largest difference from the exact formula, up to its limit or 8,192 positions.
        max_length: the longest input that it takes; None if no limit was found.
        checkpoint_bytes: what it adds to a state dict.
        notes: what it does, why it is unexplained, and what a replacement would lack.
        details: more about some of its problems, such as the formula that its frequencies do follow.
        sample: for `posenc.plot.show`, the first rows of its table, or the module itself if it is posenc's.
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


@dataclass(frozen=True, repr=False)
class Audit:
    """Print it, or leave it as the last line of a notebook cell.

    Attributes:
        findings: one for each position module, in the model's order.
        model_problems: faults that only the model as a whole shows, each with how it showed.
        replaced: the paths that `replace` has changed.
    """

    findings: tuple[Finding, ...]
    model_problems: dict[Problem, str] = field(default_factory=dict, hash=False)
    replaced: tuple[str, ...] = ()

    @property
    def problems(self) -> tuple[Problem, ...]:
        """The codes of all findings and of the model as a whole, each once."""
        found = [problem for finding in self.findings for problem in finding.problems]
        return tuple(dict.fromkeys([*found, *self.model_problems]))

    def __repr__(self) -> str:
        lines = []
        for title, rows in self._sections():
            lines.append(_printable(title))
            for label, text in rows:
                width = 10**6 if label == "in posenc" else 100  # code stays on one line, to be copied
                lines += textwrap.wrap(
                    _printable(text), width, initial_indent=f"  {label:18}", subsequent_indent=" " * 20
                )
            lines.append("")
        return "\n".join([*lines, textwrap.fill(self._summary(), 100)])

    def _repr_html_(self) -> str:
        parts = []
        for title, rows in self._sections():
            cells = [
                (label, f"<code>{html.escape(text)}</code>" if label == "in posenc" else html.escape(text))
                for label, text in rows
            ]
            table = "".join(
                f'<tr><th>{label}</th><td style="text-align:left">{text}</td></tr>' for label, text in cells
            )
            parts.append(f"<p><b>{html.escape(title)}</b></p><table>{table}</table>")
        return f'<div class="tex2jax_ignore">{"".join(parts)}<p>{html.escape(self._summary())}</p></div>'

    def _sections(self) -> Iterator[tuple[str, list[tuple[str, str]]]]:
        for finding in self.findings:
            verdict = _VERDICTS[finding.kind]
            if finding.problems:
                verdict = "FAULTY, and left as it is"
            elif finding.replacement is not None:
                verdict = f"a sound sinusoid, {'replaced' if finding.path in self.replaced else 'ready to be replaced'}"
            yield f"{finding.path or 'the model'} ({finding.class_name}): {verdict}", list(_rows(finding))
        if self.model_problems:
            yield (
                "The model as a whole: FAULTY",
                [row for item in self.model_problems.items() for row in _problem_rows(*item)],
            )

    def _summary(self) -> str:
        if self.problems:
            return _RETRAIN
        return "No fault was found." if self.findings else "No position module was found, and no fault."


def _rows(finding: Finding) -> Iterator[tuple[str, str]]:
    for problem in finding.problems:
        yield from _problem_rows(problem, finding.details.get(problem, ""))
    yield from (("note", note) for note in finding.notes)
    if finding.convention:
        yield "convention", str(finding.convention)
    if finding.error is not None:
        yield "error", f"up to {finding.error:.1e} from the exact formula"
    if finding.max_length is not None or finding.error is not None:
        yield "length limit", f"{finding.max_length:,}" if finding.max_length else "none found"
    yield "in checkpoints", f"{finding.checkpoint_bytes:,} bytes"
    if finding.python:
        yield "in posenc", finding.python


def _problem_rows(problem: Problem, detail: str = "") -> list[tuple[str, str]]:
    what, remedy = _PROBLEMS[problem]
    return [(problem, f"{what}: {detail}." if detail else f"{what}."), ("to mend it", f"{remedy}.")]


def _printable(text: str) -> str:
    """A module's name may hold a terminal's control codes."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
