"""A module's form in words, and as an expression of posenc."""

from posenc import Sinusoidal
from posenc.identify import with_options
from posenc.migrate.form import REQUIRED, Form, Output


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


def in_python(form: Form | None, sinusoid: Sinusoidal, dropout: float) -> str:
    """The module itself where it would serve as it is, and otherwise a function of the required arguments."""
    if form is None or (_is_a_plain_sum(form) and form.container is None):
        return f"posenc.{with_options(sinusoid, dropout=dropout)!r}"
    bare = f"posenc.{with_options(sinusoid, input_scale=1.0, seq_dim=-2)!r}"
    results = [_expression(form, output, bare, sinusoid) for output in form.outputs]
    results = [f"({result}).transpose(0, 1)" if form.swaps_axes else result for result in results]
    shown = [a for n, a in enumerate(form.arguments) if n == 0 or a.default is REQUIRED or a.role == "offset"]
    parameters = [a.name if a is shown[0] or a.default is REQUIRED else f"{a.name}={a.default or 0}" for a in shown]
    parameters.sort(key=lambda parameter: "=" in parameter)
    return f"lambda {', '.join(parameters)}: {results[0] if form.container is None else '(' + ', '.join(results) + ')'}"


def _is_a_plain_sum(form: Form) -> bool:
    needs_more = any(argument.default is REQUIRED for argument in form.arguments[1:])
    is_usual = form.is_plain and form.channel_axis == -1 and not form.swaps_axes and not needs_more
    return is_usual and [output.kind for output in form.outputs] == ["sum"]


def _expression(form: Form, output: Output, bare: str, sinusoid: Sinusoidal) -> str:
    first = form.arguments[0].name
    scaled = first if sinusoid.input_scale == 1 else f"{first} * {sinusoid.input_scale!r}"
    if output.kind == "input":
        return scaled
    positions = _positions(form, output.relative)
    table = f"{bare}.encode({positions}{f' % {form.period}' if form.period else ''})"
    if form.blank is not None:
        table = f"({table} * ({positions} != {form.blank})[..., None])"
    axes = list(output.axes)
    if output.kind == "sum":
        axes = list(form.sum_axes(max(form.ranks, default=3)))
        axes = axes[next(n for n, axis in enumerate(axes) if axis) :]
    if form.main == "positions" and axes:
        sizes = ["1" if axis is None else "-1" if axis == "channels" else f"{first}.shape[{axis}]" for axis in axes]
        table += f".reshape({', '.join(sizes)})"
    elif form.main != "positions" and form.padding_id is None and _given_positions(form) is None:
        table += ".T" * (axes.index("channels") < axes.index("rows"))
        if len(axes) > 2:
            table += f"[{', '.join(':' if isinstance(axis, str) else 'None' for axis in axes)}]"
        if any(isinstance(axis, int) for axis in axes):
            table += f".expand({', '.join(f'{first}.shape[{a}]' if isinstance(a, int) else '-1' for a in axes)})"
    return table if output.kind == "table" else f"{scaled} + {table}"


def _given_positions(form: Form) -> str | None:
    """The name of the argument that always holds the positions, if one does."""
    needed = [argument for n, argument in enumerate(form.arguments) if n == 0 or argument.default is REQUIRED]
    return next((argument.name for argument in needed if argument.role == "positions"), None)


def _positions(form: Form, relative: bool) -> str:
    first = form.arguments[0].name
    if given := _given_positions(form):
        return given
    if form.padding_id is not None:
        return f"(({first} != {form.padding_id}).cumsum({form.seq_axis}) * ({first} != {form.padding_id}) - 1)"
    length = first if form.main == "length" else f"{first}.shape[{form.seq_axis}]"
    counted = f"torch.arange({f'1 - {length}, ' if relative else ''}{length}){'.flip(0)' * form.descending}"
    for argument in form.arguments:
        if argument.role == "position" and argument.default is REQUIRED:
            return f"torch.full(({length},), {argument.name})"
    offset = next((argument.name for argument in form.arguments if argument.role == "offset"), None)
    return counted if offset is None else f"({counted} + {offset})"
