"""What is added to the tokens, as it was seen in a run, whichever code added it."""

from dataclasses import replace

from torch import Tensor

from posenc.migrate.fit.tables import Fit, stored_identity
from posenc.migrate.record.events import Site
from posenc.migrate.record.flow import Trace
from posenc.migrate.report.problems import Problem
from posenc.migrate.report.result import Finding

_NO_FORMULA = "its table follows no formula that posenc knows"
_ONE_NUMBER: dict[Problem, str] = {"wrong_frequencies": "each position adds one number to all its channels"}
_FEWEST_ROWS = 4


def adds_a_table(site: Site) -> bool:
    """Whether it adds other vectors to different tokens."""
    sizes = [site.operand.shape[axis] for axis in site.varied_axes]
    return site.kind == "table" and len(sizes) > 1 and sorted(sizes)[-2] >= _FEWEST_ROWS and site.has_many_values


def rows_of(site: Site) -> Tensor:
    """The vectors of a table, without their copies."""
    x = site.operand
    x = x[tuple(slice(None) if axis in site.varied_axes or axis == x.ndim - 1 else 0 for axis in range(x.ndim))]
    return x.reshape(-1, x.shape[-1])


def takes_part(path: str, site: Site) -> bool:
    """Whether the module or tensor at `path` made the operand, or applied it."""
    return any(each == path or each.startswith(f"{path}.") for each in (site.path, *site.makers))


def adds_one_number(site: Site, trace: Trace) -> bool:
    """Whether all channels of a token get the same number, which changes along the tokens."""
    tokens = {each.arranged.q.shape[1] for each in trace.attentions if each.arranged}
    axes = site.varied_axes
    is_along_tokens = len(axes) == 1 and axes[0] < site.operand.ndim - 1 and site.operand.shape[axes[0]] in tokens
    return is_along_tokens and len(site.shape) == 3 and not site.weights and site.has_many_values


def with_one_number(finding: Finding) -> Finding:
    details = {name: text for name, text in finding.details.items() if name != "constant"} | _ONE_NUMBER
    return replace(finding, problems=tuple(details), details=details, replacement=None)


def fit_site(site: Site) -> Fit:
    table = rows_of(site)
    found = stored_identity(table)
    fit = Fit("learned" if site.weights else "unexplained", reason="" if site.weights else _NO_FORMULA)
    if len(site.varied_axes) == 1:
        fit = Fit("unexplained", details=dict(_ONE_NUMBER))
    elif found and not site.is_trainable:
        fit = Fit("sinusoid", sinusoid=found.sinusoid(table.shape[1]), error=None if found.formula else found.residual)
        fit.details |= {"wrong_frequencies": found.formula} if found.formula else {}
    fit.keep_sample(table)
    return fit
