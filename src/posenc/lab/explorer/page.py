"""Putting the page together. Its scripts stay ES modules: an import map gives each its source as a `data:` URL."""

import base64
from pathlib import Path
from typing import TYPE_CHECKING, Any

import posenc
from posenc import _files, checks
from posenc.lab.explorer import exhibits, models
from posenc.lab.explorer.panels import packed
from posenc.plot.html import TEMPLATES

if TYPE_CHECKING:
    from posenc.pretrained import Inspection

SENTENCE = "the lion kills a tiger"
MAX_WORDS = 24
MAX_CHARACTERS = 400

_SCRIPTS = Path(__file__).with_name("scripts")


def render(sentence: str = SENTENCE, *, model: "Inspection | None" = None) -> str:
    """The page, which starts from this sentence. It needs no server, and fetches nothing.

    Args:
        model: what `pretrained.inspect` returned for a checkpoint, to show it beside the published models.

    Examples:
        >>> 'value="dog bites man"' in render("dog bites man")
        True
    """
    sentence = _checked(sentence)
    if model is not None and not hasattr(model, "model_type"):
        raise TypeError(f"model must be the result of posenc.pretrained.inspect, but got {checks.describe(model)}")
    shown = exhibits.published() | ({} if model is None else {"own": exhibits.exhibit(model)})
    scripts = sorted(_SCRIPTS.glob("*.js"))
    imports = {f"explorer/{path.name}": _as_url(path) for path in scripts}
    return TEMPLATES.get_template("lab/explorer/page.html").render(
        sentence=sentence, imports={"imports": imports}, data=_data() | {"exhibits": shown}, version=posenc.__version__
    )


def write(
    path: str | Path, sentence: str = SENTENCE, *, model: "Inspection | None" = None, overwrite: bool = False
) -> None:
    """Write the page. The file is complete or absent, and replaces another only if asked."""
    path = Path(path)
    if path.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"a browser would not open {path} as a page; end the name in .html")
    with _files.atomic(path, overwrite=overwrite) as partial:
        partial.write_text(render(sentence, model=model), encoding="utf-8", errors="replace")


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
            scheme: {name: packed(x) for name, x in model.state_dict().items()} for scheme, model in trained.items()
        },
    }


def _as_url(script: Path) -> str:
    return "data:text/javascript;base64," + base64.b64encode(script.read_bytes()).decode()
