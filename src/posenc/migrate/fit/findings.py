"""Finding the modules and tables that add positions, and what is wrong with them."""

import inspect
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from posenc import Additive, Encoding, RotaryBase
from posenc.identify import with_options
from posenc.migrate.fit.sites import adds_a_table, adds_one_number, fit_site, takes_part, with_one_number
from posenc.migrate.fit.tables import Fit, fit_module, stored_identity
from posenc.migrate.form import Form
from posenc.migrate.probe.attention import Survey
from posenc.migrate.probe.experiments import Experiments, batch_axes
from posenc.migrate.record.recorder import ModuleCall
from posenc.migrate.record.sandbox import joined, own_tensors, tensors_in
from posenc.migrate.replacement import Replacement
from posenc.migrate.report import wording
from posenc.migrate.report.problems import Problem
from posenc.migrate.report.result import Convention, Finding

_NOT_ALONE = "This table stays, since replace swaps only modules that do nothing but add or return such a table."
_BASE_100 = "Base 100 is also what base 10000 gives if the exponent is k/d and not 2k/d. Check that it is meant."


def find_modules(experiments: Experiments, survey: Survey | None) -> tuple[Finding, ...]:
    search = _Search(experiments, survey)
    findings = search.within("", experiments.recorder.model)
    trace = search.trace
    tables = [site for site in trace.sites if site.kind == "table" and site.varied_axes and site.operand.ndim > 1]
    read = [site for site in trace.crossed.union(*(each.sites for each in trace.attentions)) if site.kind != "table"]
    kept = []
    for finding in findings:
        added = [site for site in tables if takes_part(finding.path, site)]
        is_read_in_attention = not added and any(takes_part(finding.path, site) for site in read)
        if finding.kind == "posenc" or finding.replacement is not None or not is_read_in_attention:
            kept.append(replace(finding, line=added[0].line) if added else finding)
    for site in tables:
        is_new = not any(takes_part(finding.path, site) or finding.line == site.line for finding in kept)
        if is_new and site in trace.reached and (adds_a_table(site) or adds_one_number(site, trace)):
            found = search.table_finding(site.path, search.model.get_submodule(site.path), fit_site(site))
            kept.append(replace(found, line=site.line))
        elif adds_one_number(site, trace):
            kept = [with_one_number(each) if takes_part(each.path, site) else each for each in kept]
    return tuple(kept)


class _Search:
    def __init__(self, experiments: Experiments, survey: Survey | None) -> None:
        self.experiments, self.base = experiments, experiments.base
        self.uniform = survey.real if survey else experiments.base
        self.trace = self.uniform.trace
        self.model = experiments.recorder.model
        self.paths = {module: path for path, module in self.model.named_modules()}
        self.saved = self.model.state_dict(keep_vars=True)
        self.plain: set[Any] = set()  # the classes of modules that showed no sign of positions, with their inputs

    def fit(self, path: str, module: nn.Module) -> Fit | None:
        calls = self.experiments.whole.calls.get(path)
        if not calls or path in self.trace.mixers:
            return None
        is_bare = all(tensor.ndim < 2 for child in module.modules() for tensor in own_tensors(child).values())
        key = type(module), getattr(calls[0].first, "shape", None)
        is_involved = any((site.turns or adds_a_table(site)) and takes_part(path, site) for site in self.trace.sites)
        if is_bare and key in self.plain and not is_involved:
            return None
        fit = fit_module(module, calls)
        # Alone, a module seems to hold a table if it takes a second kind of content, or has weights for each head.
        ranks = [x.ndim for x in tensors_in(tuple(calls[0])) if x.is_floating_point() and x.ndim > 2]
        is_misleading = len(ranks) > 1 or (ranks == [4] and next(module.parameters(), None) is not None)
        if fit and fit.kind == "unexplained" and is_misleading and self.trace.attentions and not is_involved:
            fit = None
        self.plain |= {key} if fit is None else set()
        return fit

    def by_its_table(self, path: str, fit: Fit) -> Fit:
        """A module that cannot be called alone may still be seen to add a known table."""
        sites = (site for site in self.trace.sites if adds_a_table(site) and takes_part(path, site))
        seen = next(map(fit_site, sites), fit)
        has_weights = next(self.model.get_submodule(path).parameters(), None) is not None
        if seen.kind == "unexplained" or (seen.kind == "learned" and not has_weights):
            return fit
        return replace(seen, reason=f"it stays, since {fit.reason}")

    def within(self, path: str, module: nn.Module) -> list[Finding]:
        """The innermost modules that explain themselves, except that a lookup table yields to its owner."""
        if isinstance(module, (Encoding, Replacement)):
            return [self.own(path, module)]
        children = [(joined(path, name), child) for name, child in module.named_children()]
        inner = [found for at, child in children if self.paths[child] == at for found in self.within(at, child)]
        lookups = {at for at, child in children if isinstance(child, nn.Embedding)}
        may_own = not inner or (path and all(finding.path in lookups for finding in inner))
        fit = self.fit(path, module) if may_own else None
        if fit and fit.is_opaque and not inner:
            fit = self.by_its_table(path, fit)
        if fit and (fit.kind != "unexplained" or fit.details):
            return [self.finding(path, module, fit)]
        if isinstance(module, nn.Embedding) and (start := self.first_row(path, module)) is not None:
            fit = Fit("learned", max_length=module.num_embeddings - start, start=start)
            fit.keep_sample(module.weight)
            return [self.finding(path, module, fit)]
        tables = list(self.tables(path, module))
        if fit and not inner:
            return [self.finding(path, module, _merged(fit, [table for _, table in tables]))]
        return [self.table_finding(at, module, table) for at, table in tables] + inner

    def own(self, path: str, module: Encoding | Replacement) -> Finding:
        fit = Fit("posenc", sample=module.sinusoid if isinstance(module, Replacement) else module)
        if isinstance(module, Replacement):
            fit.form = module._form
        elif (
            isinstance(module, (Additive, RotaryBase))
            and module.axes is None
            and self.counts_rows(path, module.seq_dim)
        ):
            fit.details["wrong_axis"] = ""
        return self.finding(path, module, fit)

    def tables(self, path: str, module: nn.Module) -> Iterator[tuple[str, Fit]]:
        """The module's own tensors that are sinusoids, or are trained and added along the tokens."""
        for name, tensor in own_tensors(module).items():
            at = joined(path, name)
            additions = self.base.additions.get(at, [])
            spans = [[axis for axis in range(2) if addition.rows[axis] > 1] for addition in additions]
            found = None if tensor.requires_grad or isinstance(module, nn.Linear) else stored_identity(tensor)
            if found is None and not (isinstance(tensor, nn.Parameter) and any(spans)):
                continue
            fit = Fit("sinusoid" if found else "learned", max_length=tensor.numel() // tensor.shape[-1])
            fit.keep_sample(tensor.reshape(-1, tensor.shape[-1]))
            if found:
                fit.sinusoid = found.sinusoid(tensor.squeeze().shape[-1])
                fit.details |= {"wrong_frequencies": found.formula} if found.formula else {}
                fit.error = None if found.formula else found.residual
            other = self.experiments.other_batch if additions else None
            faults: list[Problem | None] = []
            for before, after, span in zip(
                additions, other.additions.get(at, []) if other else [], spans, strict=False
            ):
                batch = batch_axes(before.x, after.x)
                if batch and batch[0] < 2 and before.x.shape[1 - batch[0]] > 1:
                    fault: Problem = "wrong_axis" if after.rows[batch[0]] > 1 else "constant"
                    faults.append(None if 1 - batch[0] in span else fault)
            # One row may be added to all tokens, beside the others.
            fit.details |= {fault: "" for fault in faults if fault and (fault != "constant" or all(faults))}
            yield at, fit

    def finding(self, path: str, module: nn.Module, fit: Fit) -> Finding:
        form, sinusoid, details = fit.form, fit.sinusoid, dict(fit.details)
        meant = sinusoid
        if self.is_on_the_wrong_axis(path, module, form):
            details = {"wrong_axis": ""} | details  # type: ignore[assignment]
            if form and sinusoid and form.seq_axis is not None:
                form = form._replace(seq_axis=-2 if form.seq_axis == 0 else 0)
                meant = with_options(sinusoid, seq_dim=form.seq_axis)
        replacement = None if details else fit.replacement
        notes = _reason(fit)
        notes += [wording.in_words(fit.form)] if fit.form and fit.kind != "unexplained" else []
        notes += [_BASE_100] if sinusoid and sinusoid.base == 100 else []
        notes += _lost_methods(module) if replacement is not None else []
        notes += [f"Position 0 is its row {fit.start}, as in posenc.Learned(start={fit.start})."] if fit.start else []
        python = None
        if isinstance(module, nn.Embedding) and fit.kind == "learned" and form is None:
            python = f"torch.nn.Embedding({nn.Embedding.extra_repr(module)})"
        elif fit.learned is not None:
            python = wording.in_python(fit.learned, module)
        elif meant and form and fit.kind == "sinusoid":
            python = wording.in_python(
                fit.equal if fit.equal and not details else Replacement(meant, form, fit.dropout), module
            )
        return Finding(
            path=path,
            class_name=type(module).__name__,
            kind=fit.kind,
            problems=tuple(details),
            replacement=replacement,
            python=python,
            convention=self.convention(path, fit),
            error=fit.error,
            max_length=fit.max_length,
            checkpoint_bytes=sum(
                tensor.nbytes for tensor in module.state_dict().values() if isinstance(tensor, Tensor)
            ),
            notes=tuple(filter(None, notes)),
            details=details,
            sample=fit.sample,
        )

    def table_finding(self, path: str, owner: nn.Module, fit: Fit) -> Finding:
        return Finding(
            path=path,
            class_name=f"a tensor of {type(owner).__name__}",
            kind=fit.kind,
            problems=tuple(fit.details),
            python=f"posenc.{fit.sinusoid!r}.table({fit.max_length or 'length'})" if fit.sinusoid else None,
            convention=self.convention(path, fit),
            error=fit.error,
            max_length=fit.max_length,
            checkpoint_bytes=self.saved[path].nbytes if path in self.saved else 0,
            notes=(_NOT_ALONE,) if fit.sinusoid else tuple(_reason(fit)),
            details=fit.details,
            sample=fit.sample,
        )

    def convention(self, path: str, fit: Fit) -> Convention | None:
        if fit.sinusoid is None:
            return None
        axis = fit.form.seq_axis if fit.form else None
        axis = None if axis is None else axis % self.experiments.whole.calls[path][0].first.ndim
        options = {name: getattr(fit.sinusoid, name) for name in ("dim", "base", "layout", "freq_shift", "start")}
        return Convention(**options, input_scale=fit.sinusoid.input_scale, axis=axis, dropout=fit.dropout)

    def pairs(self, path: str) -> Iterator[tuple[ModuleCall, ModuleCall]]:
        """Each call of a module, with the same call in a run whose batch differs."""
        other = self.experiments.other_batch
        return zip(self.base.calls.get(path, []), other.calls.get(path, []) if other else [], strict=False)

    def is_on_the_wrong_axis(self, path: str, module: nn.Module, form: Form | None) -> bool:
        if isinstance(module, nn.Embedding) or (form and form.main == "positions"):
            return any(
                _counts_along(after.first, batch_axes(before.first, after.first)) for before, after in self.pairs(path)
            )
        if form and form.main == "length":
            return any(before.first != after.first for before, after in self.pairs(path))
        return bool(form and form.seq_axis is not None and self.counts_rows(path, form.seq_axis))

    def counts_rows(self, path: str, seq_axis: int) -> bool:
        """Whether a module that is given no positions counts along an axis that follows the batch."""
        return any(
            batch_axes(before.first, after.first) == [seq_axis % before.first.ndim]
            for before, after in self.pairs(path)
            if not any(x.ndim and x.dtype != torch.bool for x in tensors_in(tuple(before))[1:])
        )

    def first_row(self, path: str, module: nn.Embedding) -> int | None:
        """That of position 0, if an `nn.Embedding` looks up a count when all tokens are the same."""
        calls = self.uniform.calls.get(path)
        ids = calls[0].first if calls else None
        if not isinstance(ids, Tensor) or not _counts_along(ids, list(range(ids.ndim))):
            return None
        lead = self.experiments.lead
        if self.uniform is self.base and lead is not None and torch.equal(lead, ids):
            return None  # the example's own tokens count up
        if any(part.role == "positions" for part in self.experiments.example.parts):  # which may start anywhere
            return 0 if module.padding_idx is None else module.padding_idx + 1
        return int(ids.min())


def _reason(fit: Fit) -> list[str]:
    return [f"{fit.reason[0].upper()}{fit.reason[1:]}."] if fit.reason else []


def _counts_along(ids: Any, axes: list[int]) -> bool:
    return any(ids.shape[axis] > 1 and bool((ids.diff(dim=axis) == 1).all()) for axis in axes)


def _merged(fit: Fit, tables: list[Fit]) -> Fit:
    """An unexplained module's tables may still show a convention, or a fault."""
    for table in tables:
        fit.sinusoid, fit.max_length = fit.sinusoid or table.sinusoid, fit.max_length or table.max_length
        fit.details |= table.details
        fit.sample = table.sample if fit.sample is None else fit.sample
    return fit


def _lost_methods(module: nn.Module) -> list[str]:
    methods = [name for name, _ in inspect.getmembers(type(module), inspect.isfunction)]
    lost = [name for name in methods if not name.startswith("_") and not hasattr(Replacement, name)]
    return (
        [f"A replacement lacks its methods {', '.join(lost)}."] if lost and not isinstance(module, nn.Embedding) else []
    )
