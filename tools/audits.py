"""Audit a tiny model of each type that `pretrained` knows, and compare what it reads with what `inspect` says.

    python -m tools.audits [TYPE | config.json ...]

The two share no code: one reads the config, and the other watches the model run. A type is run with its defaults and
with each setting that gives it another scheme. A config is run shrunk, each of its towers alone.
"""

import json
import re
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

import posenc
from posenc import (
    Additive,
    Encoding,
    MultiAxisRotary,
    QueryTemperature,
    RelativeBias,
    RotaryBase,
    Sinusoidal,
    T5Bias,
    TransformerXL,
    pretrained,
)
from posenc.migrate import Audit
from posenc.pretrained.describe import families
from posenc.pretrained.describe.description import Model, describe
from posenc.pretrained.describe.families.exceptions import LIKE
from tools.families import tiny
from tools.families.tiny import Raw

AGREES, OMITS, DISAGREES = "agrees", "omits", "disagrees"
#: Where `audit` sees a learned addend that the description rightly lacks. DeepSeek-V4's is a bias among its residual
#: streams. Mask2Former's layers add the tables that are named where they are stored.
_NOT_POSITIONS = ("attn_hc", "pixel_level_module.decoder.encoder.layers.0.self_attn")
_MOST_WEIGHTS = 120_000_000


def build(start: str | Raw) -> tuple[Any, dict[str, Any]] | None:
    """A model of this type or config that runs, with its inputs."""
    with suppress(Exception):
        for raw in tiny.small_configs({"model_type": start} if isinstance(start, str) else start):
            with suppress(Exception):
                if sum(weight.numel() for weight in tiny.build(raw, "meta").parameters()) <= _MOST_WEIGHTS:
                    model = tiny.build(raw)
                    model(**(inputs := _inputs(model)))
                    return model, inputs
    return None


def _inputs(model: Any) -> dict[str, Any]:
    """With an image too, for a model such as CLIP that cannot run on text alone."""
    inputs = tiny.inputs(model, 0)
    with suppress(Exception):
        model(**inputs)
        return inputs
    size = model.config.vision_config.image_size
    return inputs | {"pixel_values": torch.randn(1, 3, size, size)}


def outcome(model: Any, inputs: dict[str, Any]) -> tuple[str, str]:
    """`AGREES`, `OMITS`, `DISAGREES`, "unchecked" or "faulty", and why. The last two omit nothing either."""
    audit = posenc.audit(model, (), inputs)
    try:
        described = describe(model.config.to_dict())
    except ValueError as error:
        is_same = "no position encoding" in str(error) and audit.problems == ("order_blind",)
        return (AGREES, "it has no positions") if is_same else (DISAGREES, str(error))
    if omitted := list(dict.fromkeys(_omissions(audit, described, _undescribed_towers(model, described)))):
        return OMITS, "; ".join(omitted)
    # A config may hold settings for a type of layer that the model has none of.
    unused = set(getattr(model.config, "rope_parameters", None) or ()) - set(
        getattr(model.config, "layer_types", None) or ()
    )
    expected = [part.encoding for part in described.main.parts if part.name not in unused and not part.is_auxiliary]
    expected = [scheme for scheme in expected if type(scheme) is not Encoding]
    if audit.verdict == "faulty":
        return "faulty", ", ".join(audit.problems)
    if audit.verdict == "unchecked":
        reasons = [*(layer.doubt for layer in audit.layers), *audit.doubts, "a module is unexplained"]
        return "unchecked", next(filter(None, reasons))
    expected = [scheme for scheme in expected if not isinstance(scheme, QueryTemperature)]  # it starts past any example
    differences = [f"{scheme!r} was not read" for scheme in expected if not _was_read(scheme, audit)]
    return (DISAGREES, "; ".join(dict.fromkeys(differences))) if differences else (AGREES, "")


def _undescribed_towers(model: Any, described: Model) -> tuple[str, ...]:
    """The names of the towers that a warning names, and the paths of their modules, which may be called otherwise."""
    names = re.findall(r"^the (\w+) model is not described", "\n".join(described.undescribed), re.MULTILINE)
    configs = [getattr(model.config, nested.key, None) for nested in described.family.towers if nested.name in names]
    modules = [(path, module.config) for path, module in model.named_modules() if hasattr(module, "config")]
    return (*names, *(path for path, config in modules if any(config is each for each in configs)))


def _omissions(audit: Audit, described: Model, towers: tuple[str, ...]) -> Iterator[str]:
    """What the audit saw that is neither a part, nor named as not described."""
    parts = described.parts.values()
    schemes = [part.encoding for part in parts]
    tables = [scheme for scheme in schemes if isinstance(scheme, Additive)]
    in_attention = [scheme for scheme in schemes if type(scheme) is not Encoding and scheme not in tables]
    for layer in audit.layers:
        if layer.encoding is not None:
            is_mentioned = any(_equal(layer.encoding, scheme) for scheme in schemes)
        elif layer.kind == "unexplained":
            is_mentioned = bool(in_attention)
        else:
            alike = [scheme for scheme in in_attention if isinstance(scheme, RotaryBase) == (layer.kind == "rotary")]
            is_mentioned = layer.kind == "none" or bool(alike)
        if not is_mentioned and not _is_named(layer.path, described, towers):
            yield f"{layer.encoding or layer.kind} in {re.sub(r'[0-9]+', 'N', layer.path)}"
    for doubt in audit.doubts:
        elsewhere = re.match(r"the rotation in (\S+) at .* reaches no softmax", doubt)
        turns_values = doubt.startswith("the values are turned")
        if (
            (elsewhere and not _is_named(elsewhere[1], described, towers))
            or (turns_values and not any("values" in remark for part in parts for remark in part.remarks))
            or (doubt.startswith("equal tokens differ") and not tables and not described.undescribed)
        ):
            yield doubt
    # Transformer-XL's sinusoid is part of its term.
    sinusoids = [scheme for scheme in schemes if isinstance(scheme, TransformerXL)]
    for finding in audit.findings:
        alike = tables + {"sinusoid": sinusoids, "unexplained": in_attention}.get(finding.kind, [])
        if not (alike or _is_named(finding.path, described, towers) or finding.path.endswith(_NOT_POSITIONS)):
            yield f"the {finding.kind} {finding.path}"


def _is_named(path: str, described: Model, towers: tuple[str, ...]) -> bool:
    """Whether a part or a warning names this module, or the tower or module that holds it."""
    path = path.removesuffix(".weight")
    last, parts = path.rpartition(".")[2], described.parts.values()
    named = {ending.removesuffix(".weight") for part in parts for ending in part.endings}
    named |= {part.name for part in parts if part.is_auxiliary}
    named |= {reason.removesuffix(" is not described") for reason in described.undescribed}
    return any(re.split(r"[ .]", name)[-1] == last for name in named) or any(tower in path for tower in towers)


def _starts(name: str) -> Iterator[tuple[str, Raw]]:
    """What to run for a type or a file, each with its label."""
    if name.endswith(".json"):
        for tower in describe(json.loads(Path(name).read_bytes())).towers:
            settings = {key: value for key, value in tower.config.items() if not key.startswith("quantization")}
            model_type = LIKE.get(tower.model_type, tower.model_type)
            yield f"{Path(name).stem} {tower.name}".strip(), settings | {"model_type": model_type}
    elif name in transformers.CONFIG_MAPPING:
        yield name, {"model_type": name}
        for changes, rows in families.family(name).variants:
            if not isinstance(rows, str):
                yield f"{name} {changes}", {"model_type": name} | changes


def _was_read(scheme: Encoding, audit: Audit) -> bool:
    if not isinstance(scheme, Additive):
        return any(_equal(layer.encoding, scheme) for layer in audit.layers)
    if not isinstance(scheme, Sinusoidal):
        is_learned = next(scheme.parameters(), None) is not None
        starts = f"start={getattr(scheme, 'start', 0)})"
        return is_learned and any(
            each.kind in ("learned", "sinusoid") and ("start=" not in str(each.notes) or starts in str(each.notes))
            for each in audit.findings
        )
    tables = [each.sample[:8].float() for each in audit.findings if each.kind == "sinusoid"]
    starts = (0, -scheme.start)  # a stored table holds the reserved rows too
    return any(torch.allclose(table[2:], scheme.table(8, offset=n)[2:], atol=1e-4) for table in tables for n in starts)


def _equal(found: Encoding | None, scheme: Encoding) -> bool:
    if isinstance(found, MultiAxisRotary) and isinstance(scheme, MultiAxisRotary):
        # A model may scale its coordinates, and an image has no time.
        ours, theirs = (nn.functional.normalize(each.frequencies()) for each in (found, scheme))
        is_same = ours.shape[1] == theirs.shape[1] and bool((torch.cdist(ours, theirs).amin(1) < 1e-4).all())
        return is_same and found.layout == scheme.layout
    if isinstance(found, RotaryBase) and isinstance(scheme, RotaryBase) and found.head_dim >= scheme.head_dim:
        x = torch.randn(1, 1, 1, found.head_dim, dtype=torch.float64)
        # Latent attention's config describes only the last channels, which turn.
        ours, theirs = (
            each(x[..., -each.head_dim :], offset=1000)[..., -scheme.head_dim :] for each in (found, scheme)
        )
        return torch.allclose(ours, theirs, atol=1e-3)
    if isinstance(found, T5Bias) or not (isinstance(found, RelativeBias) and isinstance(scheme, RelativeBias)):
        return repr(found) == repr(scheme)
    return torch.allclose(found.bias(1, 300), scheme.bias(1, 300), 1e-4)


def main(names: list[str]) -> int:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    counts: Counter[str] = Counter()
    for label, start in (each for name in names or pretrained.model_types() for each in _starts(name)):
        built = build(start)
        result, why = outcome(*built) if built else ("not built", "")
        counts[result] += 1
        print(f"{label}: {result}{': ' * bool(why)}{why}", flush=True)
    print(", ".join(f"{count} {result}" for result, count in counts.most_common()))
    return int(counts[OMITS] + counts[DISAGREES] > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
