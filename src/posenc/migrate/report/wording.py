"""A module's form in words, and as an expression of posenc."""

from typing import Any

from torch import nn

from posenc import Learned
from posenc.migrate.form import REQUIRED, Form, Output
from posenc.migrate.replacement import Replacement


def in_words(form: Form) -> str:
    """Empty for the usual module, which adds its table to its input."""
    names = {"sum": "its input plus the table", "input": "its scaled input", "table": "the table alone"}
    returned = ["2L − 1 relative rows" if output.relative else names[output.kind] for output in form.outputs]
    parts = [f"returns {' and '.join(returned)}"] * (returned != [names["sum"]])
    parts += [f"takes {form.arguments[0].name} as the {form.main}"] * (form.main != "input")
    parts += [f"takes {a.name} as the {a.role}" for a in form.arguments[1:] if a.role != "ignored"]
    parts += ["swaps the first two axes"] * form.swaps_axes
    parts += ["counts down"] * form.descending
    parts += [f"repeats every {form.period} positions"] * (form.period is not None)
    parts += [f"skips the padding id {form.padding_id}"] * (form.padding_id is not None)
    parts += [f"gives position {form.blank} zeros"] * (form.blank is not None and form.padding_id is None)
    return f"It {'; '.join(parts)}." if parts else ""


def in_python(ours: Replacement, old: nn.Module) -> str:
    """The call of `drop_in` that builds such a module, for the checkpoints of `old`."""
    form, saved = ours._form, old.state_dict()
    options: dict[str, Any] = {}
    if isinstance(ours.sinusoid, Learned):
        options["weight"] = next((name, tuple(weight.shape)) for name, weight in old.named_parameters())
        known = {options["weight"][0]}
    else:
        tables = {key: stored for key, stored in ours._stored.items() if stored.values is None and key in saved}
        plain = {key: table.shape for key, table in tables.items() if not table.offset and table.blank is None}
        options["tables"], known = plain, set(plain)
    options["ignored"] = [key for key in saved if key not in known]
    arguments = {
        each.name: each.role if each.default is REQUIRED else (each.role, each.default) for each in form.arguments
    }
    options["arguments"] = {} if arguments == {"x": "input"} else arguments
    is_usual = [output._replace(dropout=False) for output in form.outputs] == [Output("sum")]
    options["outputs"] = [] if is_usual else list(map(_changed, form.outputs))
    options["dropout"] = ours.dropout.p
    shown = [f"{name}={value!r}" for name, value in options.items() if value]
    shown += [f"container={form.container.__name__}"] if form.container else []
    rest = {name: value for name, value in _changed(form).items() if name in Form._field_defaults and name != "ranks"}
    shown += [f"{name}={value!r}" for name, value in rest.items()]
    return f"posenc.migrate.drop_in({', '.join([f'posenc.{ours.sinusoid!r}', *shown])})"


def _changed(values: Form | Output) -> dict[str, Any]:
    defaults = values._field_defaults
    return {name: value for name, value in values._asdict().items() if name not in defaults or value != defaults[name]}
