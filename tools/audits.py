"""Audit a tiny model of each type that `pretrained` knows, and compare what it reads with `from_config`.

    python -m tools.audits [TYPE ...]

The two share no code: one reads the config, and the other watches the model run.
"""

import sys
import warnings
from collections import Counter
from typing import Any

import torch
import transformers
from torch import nn

import posenc
from posenc import Additive, Encoding, MultiAxisRotary, RelativeBias, RotaryBase, Sinusoidal, T5Bias, pretrained
from posenc.migrate import Audit
from posenc.pretrained.describe.description import describe
from tools.families import tiny

AGREES = "agrees"
_MOST_WEIGHTS = 40_000_000


def build(model_type: str) -> tuple[Any, dict[str, Any]] | None:
    """A model that runs, with its inputs."""
    for raw in tiny.small_configs({"model_type": model_type}):
        try:
            if sum(weight.numel() for weight in tiny.build(raw, "meta").parameters()) <= _MOST_WEIGHTS:
                model = tiny.build(raw)
                model(**(inputs := tiny.inputs(model, 0)))
                return model, inputs
        except Exception:
            continue
    return None


def outcome(model: Any, inputs: dict[str, Any]) -> tuple[str, str]:
    """`AGREES`, "disagrees", "unchecked" or "faulty", and why."""
    audit = posenc.audit(model, (), inputs)
    try:
        described = describe(model.config.to_dict())
    except ValueError as error:
        is_same = "no position encoding" in str(error) and audit.problems == ("order_blind",)
        return (AGREES, "it has no positions") if is_same else ("disagrees", str(error))
    # A config may hold settings for a type of layer that the model has none of.
    unused = set(getattr(model.config, "rope_parameters", None) or ()) - set(
        getattr(model.config, "layer_types", None) or ()
    )
    expected = [part.encoding for part in described.main.parts if part.name not in unused]
    expected = [scheme for scheme in expected if type(scheme) is not Encoding]
    if audit.verdict == "faulty":
        return "faulty", ", ".join(audit.problems)
    if audit.verdict == "unchecked":
        reasons = [*(layer.doubt for layer in audit.layers), *audit.doubts, "a module is unexplained"]
        return "unchecked", next(filter(None, reasons))
    known = [part.encoding for part in described.parts.values()]
    read = [layer.encoding for layer in audit.layers if layer.encoding is not None]
    differences = [f"{scheme!r} was not read" for scheme in expected if not _was_read(scheme, audit)]
    differences += [
        f"{found!r} is not in the config" for found in read if not any(_equal(found, each) for each in known)
    ]
    return ("disagrees", "; ".join(dict.fromkeys(differences))) if differences else (AGREES, "")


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


def main(model_types: list[str]) -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    counts: Counter[str] = Counter()
    for model_type in model_types or sorted(pretrained.model_types()):
        built = build(model_type) if model_type in transformers.CONFIG_MAPPING else None
        result, why = outcome(*built) if built else ("not built", "")
        counts[result] += 1
        print(f"{model_type}: {result}{': ' * bool(why)}{why}", flush=True)
    print(", ".join(f"{count} {result}" for result, count in counts.most_common()))


if __name__ == "__main__":
    main(sys.argv[1:])
