"""Putting the page together. Its scripts stay ES modules: an import map gives each its source as a `data:` URL."""

import base64
from pathlib import Path
from typing import Any

import posenc
from posenc import _files, checks
from posenc.lab.explorer import models
from posenc.plot.html import TEMPLATES

SENTENCE = "the lion kills a tiger"
MAX_WORDS = 24
MAX_CHARACTERS = 400

_SCRIPTS = Path(__file__).with_name("scripts")


def render(sentence: str = SENTENCE) -> str:
    """The page, which starts from this sentence. It needs no server, and fetches nothing.

    Examples:
        >>> 'value="dog bites man"' in render("dog bites man")
        True
    """
    sentence = _checked(sentence)
    scripts = sorted(_SCRIPTS.glob("*.js"))
    imports = {f"explorer/{path.name}": "data:text/javascript;base64," + _base64(path.read_bytes()) for path in scripts}
    return TEMPLATES.get_template("lab/explorer/page.html").render(
        sentence=sentence, imports={"imports": imports}, data=_data(), version=posenc.__version__
    )


def write(path: str | Path, sentence: str = SENTENCE, *, overwrite: bool = False) -> None:
    """Write the page. The file is complete or absent, and replaces another only if asked."""
    path = Path(path)
    if path.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"a browser would not open {path} as a page; end the name in .html")
    with _files.atomic(path, overwrite=overwrite) as partial:
        partial.write_text(render(sentence), encoding="utf-8", errors="replace")


def _checked(sentence: str) -> str:
    if not isinstance(sentence, str):
        raise TypeError(f"sentence must be a string, but got {checks.describe(sentence)}")
    words = sentence.split()
    sentence = " ".join(words)
    if not words:
        raise ValueError(f'the sentence has no words; try "{SENTENCE}"')
    if len(words) > MAX_WORDS or len(sentence) > MAX_CHARACTERS:
        raise ValueError(
            f"the sentence has {len(words):,} words and {len(sentence):,} characters, "
            f"but the page takes at most {MAX_WORDS} and {MAX_CHARACTERS}; shorten it"
        )
    return sentence


def _data() -> dict[str, Any]:
    """What the scripts take from the library."""
    trained = models.trained()
    return {
        "maxWords": MAX_WORDS,
        "maxCharacters": MAX_CHARACTERS,
        "lag": models.LAG,
        "symbols": models.SYMBOLS,
        "dim": models.DIM,
        "heads": models.HEADS,
        "layers": models.LAYERS,
        "trainedLength": models.TRAINED_LENGTH,
        "longest": models.LONGEST,
        "modelSlopes": models.SLOPES,
        "standardSlopes": posenc.functional.alibi_slopes(8),
        "buckets": posenc.functional.t5_buckets(bidirectional=False),
        "accuracy": {scheme: models.accuracy_by_position(model) for scheme, model in trained.items()},
        "weights": {
            scheme: {name: _base64(x.numpy().astype("<f4").tobytes()) for name, x in model.state_dict().items()}
            for scheme, model in trained.items()
        },
    }


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
