"""The schemes under comparison: how each is built, and what can be learnt about it before any training."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import posenc
from posenc import checks
from posenc.lab.comparison.records import VOCABULARY, Scheme, Settings
from posenc.lab.transformer import Transformer

Recipe = str | posenc.Encoding | Callable[..., posenc.Encoding]
YARN, REROPE, SELF_EXTEND = "+yarn", "+rerope", "+self-extend"


@dataclass(frozen=True)
class SchemeSpec:
    scheme: Scheme
    make: Callable[[], posenc.Encoding]
    #: The lengths that it can be scored at, and why it cannot at the others.
    lengths: tuple[int, ...]
    unable: str | None
    #: For a scheme that is not trained: the one whose trained weights it is scored on, and the method applied to them.
    trained_as: str | None = None
    method: str | None = None


def prepare_schemes(schemes: Sequence[str] | Mapping[str, Recipe], settings: Settings) -> list[SchemeSpec]:
    """Try each scheme in a model on the CPU, so that one that cannot train fails now and not after the others."""
    if isinstance(schemes, str) or not isinstance(schemes, (Sequence, Mapping)):
        raise TypeError(f"schemes must be a list of names or a dict, but got {checks.describe(schemes)}")
    if not schemes:
        raise ValueError(f"there is no scheme to compare; choose from {', '.join(posenc.SCHEMES)}")
    for name in schemes:
        if not isinstance(name, str):
            raise TypeError(f'give each encoding a name, as in schemes={{"mine": ...}}; got {checks.describe(name)}')
        if name.endswith(YARN):
            raise ValueError(f"{name} cannot be named: it is scored whenever {name.removesuffix(YARN)} is")
    recipes = schemes if isinstance(schemes, Mapping) else {name: name for name in schemes}
    specs: dict[str, SchemeSpec] = {}

    def trained(name: str) -> SchemeSpec:
        if name not in specs:
            specs[name] = _examine(name, partial(_make, recipes.get(name, name), settings), settings)
        return specs[name]

    for name, recipe in recipes.items():
        if isinstance(recipe, str) and recipe.endswith((REROPE, SELF_EXTEND)):
            base, plus, method = recipe.rpartition("+")
            specs[name] = _derived(name, trained(base), plus + method, settings)
        else:
            trained(name)
    return list(specs.values())


def new_model(make: Callable[[], posenc.Encoding], settings: Settings, seed: int, *, num_layers: int) -> Transformer:
    """The encoding draws from a stream of its own, so the shared weights depend on the seed and on nothing else."""
    with torch.device("cpu"):  # so that every device starts from the same weights too
        torch.manual_seed(2 * seed + 1)
        encoding = make()
        torch.manual_seed(2 * seed)
        sizes = {"dim": settings.dim, "num_heads": settings.num_heads, "num_layers": num_layers}
        return Transformer(VOCABULARY, encoding=encoding, causal=True, **sizes)


def with_yarn(encoding: posenc.Encoding, trained: int, length: int) -> posenc.Rotary | None:
    """A plain `Rotary` stretched from its training length to `length`; for any other encoding, None."""
    if type(encoding) is not posenc.Rotary or encoding.base <= 1:
        return None
    options = {name: getattr(encoding, name) for name in ("base", "layout", "rotary_dim", "channels", "direction")}
    like = partial(posenc.Rotary, encoding.head_dim, **options)
    is_scaled = encoding.scaling is not None or encoding.attention_factor != 1
    if is_scaled or not torch.equal(like().frequencies(), encoding.frequencies()):
        return None
    return like(scaling=None if length == trained else posenc.scaling.YaRN(length / trained, trained))


def capped(encoding: posenc.Encoding, method: str, trained: int, length: int) -> posenc.Encoding:
    """A rotary encoding under ReRoPE or Self-Extend, for `length` tokens. At its training length it stays as it is."""
    if not isinstance(encoding, posenc.RotaryBase):
        raise ValueError(f"{method} needs a rotary scheme, but got {encoding!r}")
    if length == trained:
        return encoding
    if method == REROPE:
        return posenc.ReRoPE(encoding, window=trained // 2, trained_length=trained)
    fitted = posenc.SelfExtend.for_length(encoding, trained, length)
    return posenc.SelfExtend(encoding, window=fitted.window, group=fitted.group)  # stored folders hold this repr


def _derived(name: str, base: SchemeSpec, method: str, settings: Settings) -> SchemeSpec:
    description = repr(capped(base.make(), method, settings.length, settings.lengths[-1]))
    scheme = replace(base.scheme, name=name, description=description)
    return replace(base, scheme=scheme, trained_as=base.scheme.name, method=method)


def _make(recipe: Recipe, settings: Settings) -> posenc.Encoding:
    model = posenc.ModelSpec(settings.dim, settings.num_heads, max_length=settings.length, causal=True)
    if isinstance(recipe, str):
        return posenc.build(recipe, **vars(model), **_options(recipe, settings.length))
    made: object = recipe
    if callable(recipe) and not isinstance(recipe, nn.Module):
        parameters = inspect.signature(recipe).parameters.values()
        takes_model = any(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
        made = recipe(model) if takes_model else recipe()
    if not isinstance(made, posenc.Encoding):
        raise TypeError(
            f"a scheme is a name, a posenc.Encoding or a function that returns one, but got {checks.describe(made)}"
        )
    return copy.deepcopy(made).cpu()


def _options(name: str, length: int) -> dict[str, Any]:
    """A table must end well within the training length, or its far rows would stay untrained."""
    reach = min(128, length // 2)
    by_name = {
        "t5": {"max_distance": reach, "num_buckets": min(32, reach)},
        "shaw": {"left": min(16, reach), "right": 0},
        "disentangled": {"max_distance": reach, "buckets": min(32, reach // 2 * 2)},
    }
    return by_name.get(name, {})


def _examine(name: str, make: Callable[[], posenc.Encoding], settings: Settings) -> SchemeSpec:
    model = new_model(make, settings, 0, num_layers=1).eval()
    tokens = torch.arange(settings.lengths[-1])[None] * 7 % VOCABULARY
    logits = model(tokens[:, : settings.length])
    if not logits.isfinite().all():
        raise ValueError(f"the {name} scheme makes an untrained model give NaN or infinity; check its arithmetic")
    fingerprint = tuple(round(value, 6) for value in logits[0, -4:, :4].flatten().tolist())
    scheme = Scheme(name, repr(model.encoding), sum(p.numel() for p in model.encoding.parameters()), fingerprint)

    trained = _entries_read(model.encoding, logits)
    lengths, unable = [settings.length], None
    for length in settings.lengths[1:]:
        try:
            read = _entries_read(model.encoding, model(tokens[:, :length]))
        except (ValueError, IndexError, RuntimeError) as error:
            if "allocate memory" in str(error):
                raise
            table = isinstance(model.encoding, posenc.Learned)
            unable = f"its table has no trained row past the first {settings.length}" if table else str(error)
            break
        if any((now & ~before).any() for now, before in zip(read, trained, strict=True)):
            unable = f"at length {length} it would read entries of its table that training never reaches"
            break
        lengths.append(length)
    return SchemeSpec(scheme, make, tuple(lengths), unable)


def _entries_read(encoding: posenc.Encoding, logits: Tensor) -> list[Tensor]:
    """Which of the encoding's weights the logits depend on. A linear layer is no table: its units may just be idle."""
    modules = [module for module in encoding.modules() if not isinstance(module, nn.Linear)]
    tables = [weight for module in modules for weight in module.parameters(recurse=False) if weight.requires_grad]
    gradients = torch.autograd.grad(logits.square().sum(), tables, materialize_grads=True) if tables else ()
    return [gradient != 0 for gradient in gradients]
