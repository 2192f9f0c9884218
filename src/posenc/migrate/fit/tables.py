"""From what a module does to what it is: a sinusoid with a replacement, a learned table, a fault, or unexplained."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from posenc import Encoding, Learned, Sinusoidal
from posenc.identify import NEAR, Identity, first_mismatch, identify, is_waves, with_options
from posenc.migrate.fit.rotation import FIRST_MERGE
from posenc.migrate.form import Form
from posenc.migrate.probe.modules import Layout, ModuleProbe, Unexplained, UnknownCall
from posenc.migrate.record.recorder import ModuleCall
from posenc.migrate.record.sandbox import all_tensors, tensors_in, with_noise
from posenc.migrate.replacement import Replacement
from posenc.migrate.report.problems import Problem
from posenc.migrate.report.result import Kind
from posenc.migrate.verify import trial

SAMPLE_ROWS = 512


@dataclass
class Fit:
    """What is known of a module. `details` says more about each problem, and `reason` why it is unexplained."""

    kind: Kind
    form: Form | None = None
    sinusoid: Sinusoidal | None = None
    dropout: float = 0.0
    details: dict[Problem, str] = dataclasses.field(default_factory=dict)
    replacement: Replacement | None = None
    equal: Replacement | None = None  # that, even where it could not be swapped in
    learned: Replacement | None = None  # the same for a learned table
    start: int = 0  # the rows of a learned table before position 0
    error: float | None = None
    max_length: int | None = None
    reason: str = ""
    is_opaque: bool = False  # unexplained for how it is called, and not for what it gives
    sample: Tensor | Encoding | None = None

    def keep_sample(self, table: Tensor) -> None:
        self.sample = table[:SAMPLE_ROWS].detach().to("cpu", copy=True)


def fit_module(module: nn.Module, calls: Sequence[ModuleCall]) -> Fit | None:
    """None for a module that shows no sign of positions."""
    probe = ModuleProbe(module, calls)
    if not isinstance(probe.first, Tensor) and type(probe.first) is not int:
        return None
    zeros = [weight for weight in module.parameters() if weight.requires_grad and weight.ndim > 1 and not weight.any()]
    with with_noise(zeros):  # a learned table may start as zeros
        return _fit(ModuleProbe(module, calls) if zeros else probe)


def _fit(probe: ModuleProbe) -> Fit | None:
    fit = Fit("unexplained")
    try:
        layout = Layout(probe)
        if layout.form is None:
            return _constant(probe, layout)
        fit.form = layout.form
        return _fit_table(probe, layout, fit)
    except Unexplained as reason:
        if _returns_a_trained_table(probe):
            return Fit("learned", reason="it returns its whole table")
        return dataclasses.replace(
            fit, kind="unexplained", reason=str(reason), is_opaque=fit.form is None or isinstance(reason, UnknownCall)
        )


def stored_identity(tensor: Tensor) -> Identity | None:
    """What a stored tensor holds, if it is a table of waves."""
    table = tensor.squeeze()
    if table.ndim != 2 or min(table.shape) < 4 or not table.is_floating_point() or not _could_be_waves(table[2:4]):
        return None
    found = identify(table) if table.isfinite().all() else None
    return None if found is None or found.convention == "learned" else found


def _could_be_waves(rows: Tensor) -> bool:
    return bool((rows.abs() <= 1).all() and rows.float().square().mean() > 0.1)


def _constant(probe: ModuleProbe, layout: Layout) -> Fit | None:
    """One vector for all tokens. It is a mere bias unless it changes with their number or comes from a sinusoid."""
    if not isinstance(probe.first, Tensor) or probe.first.ndim < 2:
        return None
    results = [probe.outputs(probe.filled(shape)) for shape in (probe.first.shape, layout.shape)]
    if not all(
        outputs and outputs[0].ndim and outputs[0].numel() and not outputs[0].is_complex() for outputs in results
    ):
        return None
    vector, resized = (outputs[0].reshape(-1, outputs[0].shape[-1])[0] for outputs in results)
    if vector.shape != resized.shape or len(vector) < 4 or len(vector.unique()) < 2 or not vector.isfinite().all():
        return None
    held = next(filter(None, map(stored_identity, all_tensors(probe.module).values())), None)
    if held is None and torch.allclose(vector, resized, 1e-2, 1e-4):
        return None
    if any(len(call.args) + len(call.kwargs) > 1 for call in probe.calls):
        raise Unexplained("it gives all tokens one vector, which its other arguments choose")
    fit = Fit("sinusoid" if held else "unexplained", details={"constant": ""})
    fit.keep_sample(vector.expand(SAMPLE_ROWS, -1))
    if held:
        fit.sinusoid = held.sinusoid(len(vector))
        fit.details |= {"wrong_frequencies": held.formula} if held.formula else {}
    return fit


def _fit_table(probe: ModuleProbe, layout: Layout, fit: Fit) -> Fit | None:
    assert fit.form is not None
    weights = dict(probe.module.named_parameters())
    sample = layout.table(layout.shape[layout.rows_axis])
    may_be_waves = sample is not None and _could_be_waves(sample[-2:]) and not torch.equal(sample, sample.round())
    if fit.form.main == "positions" and not may_be_waves:
        return None  # a table of tokens, or a one-hot code
    if sample is None:
        raise Unexplained("the size of its result does not follow its input")
    if is_waves(sample) and not weights and sample[-2:].square().mean() > 0.75:  # a sinusoid's is a half
        raise Unexplained("it gives cosines without their sines")
    table, fit.max_length = layout.longest()
    fit.keep_sample(table)
    trainable = [name for name, weight in weights.items() if weight.requires_grad]
    if any(weights[name].numel() >= table.numel() for name in trainable):
        return None if fit.form.main == "positions" else _learned(probe, layout, fit)
    if min(table.shape) < 4:
        raise Unexplained("it has fewer than 4 positions or channels, which is too few to tell")

    fit.form, table, merged = _in_order(fit.form, table)
    fit.keep_sample(table)
    found = identify(table[:8] if merged else table)
    if found.convention == "learned" and not (merged and found.residual < NEAR):
        if any(weight.numel() >= table.numel() for weight in weights.values()):
            return None if fit.form.main == "positions" else _learned(probe, layout, fit)
        fit.details |= _bug_on_the_example(probe, layout)
        raise Unexplained(f"it has a trainable {trainable[0]}" if trainable else _no_formula(found))
    seq_dim = -2 if fit.form.seq_axis is None else fit.form.seq_axis
    fit.sinusoid = with_options(
        found.sinusoid(table.shape[1]), input_scale=_input_scale(probe, layout), seq_dim=seq_dim
    )
    fit.kind = "sinusoid"
    skipped = _blank_row(table)
    exact = fit.sinusoid.table(len(table), dtype=torch.float64, device="cpu")
    fit.error = float((exact - table.cpu())[skipped:].abs().max())
    fit.form, fit.dropout = trial.with_dropout(probe, layout, fit.form)
    fit.details |= {"wrong_frequencies": found.formula} if found.formula else {}
    fit.details |= {"merged_positions": f"positions {merged} and {merged + 1} get one vector"} if merged else {}
    if fit.details:
        return fit
    if trainable:
        raise Unexplained(f"it has a trainable {trainable[0]}, which a formula would lose")
    if mismatch := first_mismatch(table[skipped:], fit.sinusoid, skipped):
        raise Unexplained(f"its table is near the sinusoid, but {mismatch}")
    fit.form = fit.form._replace(blank=skipped - 1 if skipped else None)
    fit.equal = trial.replacement(probe, layout, fit.form, fit.sinusoid, fit.dropout, table)
    fit.form = fit.equal._form
    if probe.reads.unseen:
        fit.reason = f"it stays, since it reads {probe.reads.unseen[0]}, which could change unseen by a replacement"
    else:
        fit.replacement = fit.equal
    return fit


def _learned(probe: ModuleProbe, layout: Layout, fit: Fit) -> Fit:
    assert fit.form is not None
    if not trial.is_linear(probe, layout):
        raise Unexplained("it has a learned table, and does more than add it")
    fit.kind = "learned"
    weight, *others = sorted(probe.module.parameters(), key=Tensor.numel, reverse=True)
    table = layout.table(layout.shape[layout.rows_axis])
    rows = weight.detach().reshape(-1, weight.shape[-1])
    if others or table is None or rows.shape[1] != table.shape[1]:
        return fit
    fit.start = int((rows - table[0]).abs().amax(1).argmin())
    seq_dim = -2 if fit.form.seq_axis is None else fit.form.seq_axis
    learned = Learned.from_weight(rows, start=fit.start, input_scale=_input_scale(probe, layout), seq_dim=seq_dim)
    with contextlib.suppress(Unexplained):
        form, rate = trial.with_dropout(probe, layout, fit.form)
        fit.learned = trial.tried(probe, layout, form, learned, rate, table)
    return fit


def _returns_a_trained_table(probe: ModuleProbe) -> bool:
    results = tensors_in(probe.run(probe.calls[0]))
    tables = [weight.squeeze() for weight in probe.module.parameters() if weight.requires_grad]
    return any(
        table.ndim == 2 and x.shape[-2:] == table.shape and bool((x == table).all())
        for x in results
        for table in tables
    )


def _bug_on_the_example(probe: ModuleProbe, layout: Layout) -> dict[Problem, str]:
    """A module may follow a formula at the example's length, and rescale its positions at any other."""
    length = probe.first.shape[layout.rows_axis] if isinstance(probe.first, Tensor) else probe.first
    table = layout.table(length)
    found = None if table is None else stored_identity(table)
    return {"wrong_frequencies": found.formula} if found and found.formula else {}


def _no_formula(found: Identity) -> str:
    near = f", though it is within {found.residual:.2g} of the sinusoid" if found.residual < NEAR else ""
    return f"its table follows no formula that posenc knows{near}"


def _blank_row(table: Tensor) -> int:
    """How many first rows to pass over, where one of them is zeros for padding."""
    return next((row + 1 for row in range(2) if not table[row].any()), 0)


def _in_order(form: Form, table: Tensor) -> tuple[Form, Tensor, int | None]:
    """The distinct rows from position 0 upward, and the first position that shares its row with the next."""
    if form.outputs[form.encoded].relative:
        middle = len(table) // 2
        descending = identify(table[middle:][:16]).convention == "learned" if middle > 2 else False
        form, table = form._replace(descending=descending), (table.flip(0) if descending else table)[middle:]
    elif identify(table[:16]).convention == "learned" and identify(table[-16:].flip(0)).convention != "learned":
        form, table = form._replace(descending=True), table.flip(0)
    repeats = (table[1:] == table[:-1]).all(1)
    if repeats.any():
        first = int(repeats.nonzero()[0])
        is_clamped = repeats[first:].all()
        return form, table, first if first >= FIRST_MERGE - 2 and not is_clamped else None
    returns = (table[4:] == table[0]).all(1).nonzero()
    period = int(returns[0]) + 4 if len(returns) else 0
    if period and torch.equal(table[period:], table[:-period]):
        return form._replace(period=period), table[:period], None
    return form, table, None


def _input_scale(probe: ModuleProbe, layout: Layout) -> float:
    if not any(layout.reads_values) or layout.form is None or layout.form.main != "input":
        return 1.0
    index, large = layout.reads_values.index(True), 256
    low, high = (probe.outputs(probe.filled(layout.shape, value)) for value in (0, large))
    if not high or not high[index].isfinite().all():
        raise Unexplained("its result is not its input plus a table")
    measured = float((high[index].double() - low[index].double()).mean()) / large
    root = math.sqrt(layout.shape[layout.form.channel_axis])
    precision = max(torch.finfo(probe.first.dtype).eps, 1e-6)
    return next((n for n in (1.0, root) if math.isclose(measured, n, rel_tol=precision)), float(f"{measured:.7g}"))
