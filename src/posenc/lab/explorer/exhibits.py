"""What the page shows of a real model: from what `pretrained.inspect` found, to JSON."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from string import digits
from typing import TYPE_CHECKING, Any

from posenc._text import escaped
from posenc.lab.explorer.panels import panels

if TYPE_CHECKING:
    from posenc.pretrained import Finding, Inspection

#: The exhibits that every page has, each with its source and licence. `make explorer-data` writes it.
PUBLISHED = Path(__file__).with_name("published.json")
#: So that the page stays under 3 MB.
MOST_PARTS = 6
_LONG_TUPLE = re.compile(r"\((?:[\d.e-]+, ){8,}[\d.e-]+\)")  # such as LongRoPE's factors


def published() -> dict[str, Any]:
    return json.loads(PUBLISHED.read_bytes())  # type: ignore[no-any-return]


def exhibit(found: "Inspection") -> dict[str, Any]:
    """Where there are too many parts, the first layer stands for the others. A folder's path stays off the page."""
    shown = found.parts
    if len(shown) > MOST_PARTS:
        firsts: dict[str, Finding] = {}
        for part in shown:
            firsts.setdefault(part.name.rstrip(digits), part)
        shown = list(firsts.values())[:MOST_PARTS]
    notes = [f"Warning: {warning}." for warning in found.warnings]
    if len(shown) < len(found.parts):
        notes.append(f"It has {len(found.parts)} encodings, and the page shows {len(shown)}; posenc inspect lists all.")
    name = found.model if found.commit else Path(found.model).resolve().name
    if Path(found.model).is_absolute():
        notes = [note.replace(found.model, name) for note in notes]
    return {
        "model": escaped(name),
        "commit": found.commit,
        "notes": [escaped(note) for note in notes],
        "parts": [_part(part) for part in shown],
    }


def _part(part: "Finding") -> dict[str, Any]:
    facts, drawn = list(_lengths(part)), []
    try:
        if any(weight.is_meta for weight in part.encoding.parameters()):
            raise ValueError("the checkpoint has no safetensors weights")
        if not (drawn := panels(part.encoding, part.length, part.trained_length)):
            raise ValueError("it has no table, wavelengths or bias")
    except ValueError as error:
        facts.append(f"There is nothing to draw: {error}.")
    python = _LONG_TUPLE.sub("(…)", part.python)
    remarks = [f"Note: {escaped(remark)}." for remark in part.remarks]
    return {"name": escaped(part.name), "python": python, "facts": facts, "remarks": remarks, "panels": drawn}


def _lengths(part: "Finding") -> Iterator[str]:
    if part.image_size:
        yield "It is made for images of {} × {} pixels.".format(*part.image_size)
    if part.trained_length and part.length and part.trained_length < part.length:
        yield f"Its trained length ends at {part.trained_length:,} {part.unit}, and its config allows {part.length:,}."
    elif length := part.trained_length or part.length:  # a config that was only given a higher limit looks the same
        yield f"Its config gives a length of {length:,} {part.unit}: the trained one, unless it was raised since."
    elif part.unit != "pixels":
        yield "Its config does not tell the trained length."
    if part.hard_limit:
        yield "A longer input fails."
