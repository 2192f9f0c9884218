"""An audit as titled rows, and those as text for a terminal."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from posenc import Compose, Encoding
from posenc._text import escaped
from posenc.migrate.report.problems import ADVICE, Problem

if TYPE_CHECKING:
    from posenc.migrate.report.result import Audit, Finding, Layer

CODE = "in posenc"
_KINDS = {
    "sinusoid": "a sinusoid",
    "learned": "a learned table, which stays as it is",
    "posenc": "one of posenc's own",
    "unexplained": "unexplained, and left as it is",
}
_LAYER_KINDS = {"none": "no rotation or bias", "rotary": "rotary", "alibi": "ALiBi", "bias": "a bias by distance"}
_OPENINGS = {"a", "an", "equal", "every", "in", "it", "its", "no", "one", "positions", "the", "these", "they"}
_WIDTH, _INDENT = 100, 20


class Section(NamedTuple):
    title: str
    rows: list[tuple[str, str]]
    layer: "Layer | None" = None  # to be drawn


def as_text(audit: "Audit") -> str:
    lines = []
    for title, rows, _ in sections(audit):
        lines.append(escaped(title))
        for label, text in rows:
            width = 10**6 if label in (CODE, "where") else _WIDTH  # these stay on one line, to be copied
            start = f"  {label}".ljust(_INDENT)
            wrapper = textwrap.TextWrapper(width, start, " " * _INDENT, break_long_words=False, break_on_hyphens=False)
            lines += wrapper.wrap(escaped(text))
        lines.append("")
    return "\n".join([*lines, textwrap.fill(summary(audit), _WIDTH)])


def sections(audit: "Audit") -> Iterator[Section]:
    for finding in audit.findings:
        verdict = _KINDS[finding.kind]
        if finding.problems:
            verdict = "FAULTY, and left as it is"
        elif finding.replacement is not None:
            verdict = f"a sound sinusoid, {'replaced' if finding.path in audit.replaced else 'ready to be replaced'}"
        yield Section(f"{finding.path or 'the model'} ({finding.class_name}): {verdict}", list(_finding_rows(finding)))
    groups: dict[object, list[Layer]] = {}
    for layer in audit.layers:
        causes = layer.details.get("differs"), layer.details.get("wrong_axis")
        scheme = "a grid" if layer.grid else repr(layer.encoding)  # whose frequencies differ by rounding
        groups.setdefault((layer.kind, scheme, layer.problems, causes, layer.doubt), []).append(layer)
    for layers in groups.values():
        layer = layers[0]
        verdict = "FAULTY" if layer.problems else "UNCHECKED" if layer.doubt else _LAYER_KINDS[layer.kind]
        yield Section(f"{_names([each.path for each in layers])}: {verdict}", list(_layer_rows(layer)), layer)
    rows = [row for item in audit.model_problems.items() for row in _problem_rows(*item)]
    if rows or audit.doubts:
        rows += [("unchecked", _sentence(doubt)) for doubt in audit.doubts]
        yield Section(f"The model as a whole: {'FAULTY' if audit.model_problems else 'UNCHECKED'}", rows)


def summary(audit: "Audit") -> str:
    if audit.verdict == "faulty":
        return f"Faulty: {', '.join(audit.problems)}."
    if audit.verdict == "unchecked":
        return "Unchecked: no fault was found, but something that matters could not be read."
    count = len(audit.layers)
    return f"Sound: {count} self-attention layer{'s were' if count > 1 else ' was'} read, and no fault was found."


def _names(paths: Sequence[str]) -> str:
    """`blocks.0.attn` and `blocks.1.attn` are `blocks.{0-1}.attn`."""
    names = [(path or "the model").split(".") for path in dict.fromkeys(paths)]
    count = f" ({len(paths)} layers)" * (len(paths) > 1)
    columns = [list(dict.fromkeys(column)) for column in zip(*names, strict=False)]
    varied = [column for column in columns if len(column) > 1]
    if (
        len(set(map(len, names))) > 1
        or len(varied) > 1
        or not all(part.isdecimal() for each in varied for part in each)
    ):
        return f"{'.'.join(names[0])} and others{count}"
    return ".".join(column[0] if len(column) == 1 else f"{{{_ranges(column)}}}" for column in columns) + count


def _ranges(numbers: list[str]) -> str:
    values = sorted(map(int, numbers))
    starts, ends = ([n for n in values if n + step not in values] for step in (-1, 1))
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))


def _layer_rows(layer: "Layer") -> Iterator[tuple[str, str]]:
    for problem in layer.problems:
        yield from _problem_rows(problem, layer.details[problem], layer.line)
    if layer.doubt:
        yield "unchecked", _sentence(layer.doubt)
    if layer.grid:
        yield "note", f"It turns by row and column. The tokens fill {layer.grid}."
    if layer.encoding is not None and (python := _python(layer.encoding)):
        yield CODE, python


def _python(scheme: Encoding) -> str:
    """Empty for a bias that was only measured."""
    if isinstance(scheme, Compose):
        parts = [_python(part) for part in scheme.parts]
        return f"posenc.Compose({', '.join(parts)})" if all(parts) else ""
    is_public = scheme.__module__.startswith("posenc.encodings")
    return f"posenc.{scheme!r}".replace("scaling=", "scaling=posenc.scaling.") if is_public else ""


def _finding_rows(finding: "Finding") -> Iterator[tuple[str, str]]:
    for problem in finding.problems:
        yield from _problem_rows(problem, finding.details.get(problem, ""), finding.line)
    yield from (("note", note) for note in finding.notes)
    if finding.convention:
        yield "convention", str(finding.convention)
    if finding.error is not None:
        yield "error", f"up to {finding.error:.1e} from the exact formula"
    if finding.max_length is not None or finding.error is not None:
        yield "length limit", f"{finding.max_length:,}" if finding.max_length else "none found"
    yield "in checkpoints", f"{finding.checkpoint_bytes:,} bytes"
    if finding.python:
        yield CODE, finding.python


def _problem_rows(problem: Problem, evidence: str, line: str = "") -> list[tuple[str, str]]:
    advice = ADVICE[problem]
    rows = [(problem, f"{advice.meaning}."), ("evidence", evidence and _sentence(evidence)), ("where", line)]
    rows += [
        ("usual cause", f"{advice.cause}."),
        ("to mend it", f"{advice.remedy}."),
        ("weights", f"{advice.weights}."),
    ]
    return [(label, text) for label, text in rows if text]


def _sentence(text: str) -> str:
    """A path or a name from the user's code keeps its case."""
    first = text.partition(" ")[0]
    return f"{text[0].upper() + text[1:] if first in _OPENINGS else text}."
