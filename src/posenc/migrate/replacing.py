"""Swapping a model's sound sinusoids for posenc's."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from posenc import checks
from posenc._ops.torch_compat import share_hooks
from posenc.identify import noise
from posenc.migrate.auditing import audit_of, experiments_on
from posenc.migrate.record.recorder import Recorder
from posenc.migrate.replacement import Replacement
from posenc.migrate.report.result import Audit

#: How much larger, as a share of its size, the change in a model's output may be than the error of the old table.
_AMPLIFICATION = 20


def replace(
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    batch_dim: int | None = 0,
    save_table: bool = False,
) -> Audit:
    """Swap each sound sinusoid of a model for an exact one with no length limit, in place, and return the `audit`.

    Faulty, learned and unexplained modules stay. If the model's output on the example then differs by more than the
    old tables' own error explains, or it fails, the model is put back as it was and `RuntimeError` is raised.

    Args:
        args: as in `audit`, and so are `kwargs` and `batch_dim`.
        save_table: keep writing the old tables into `state_dict()`, so that the unmodified code loads new checkpoints.
            Old checkpoints load either way.
    """
    checks.flag("save_table", save_table)
    experiments = experiments_on(model, args, kwargs, batch_dim)
    audit = audit_of(experiments)
    new = {finding.path: finding.replacement for finding in audit.findings if finding.replacement is not None}
    if "" in new:
        raise ValueError(
            f"the model is itself the position module ({type(model).__name__}), so it cannot be swapped in place; "
            "pass the model that holds it, or use posenc.audit(module, args).findings[0].replacement"
        )
    if not new:
        return audit
    swaps = {model.get_submodule(path): module for path, module in new.items()}
    places = [(path, old) for path, old in model.named_modules(remove_duplicate=False) if old in swaps]
    try:
        for path, old in places:
            share_hooks(old, swaps[old])
            _put(model, path, swaps[old])
        after = Recorder(model, copies_all=True).run(experiments.example).outputs
        _compare(
            experiments.whole.outputs,
            after,
            max(finding.error or 0 for finding in audit.findings if finding.path in new),
        )
    except BaseException as error:
        for path, old in places:
            _put(model, path, old)
        if not isinstance(error, Exception):
            raise
        raise RuntimeError(f"the model is as it was, because with {', '.join(new)} replaced: {error}") from error
    for module in new.values():
        assert isinstance(module, Replacement)
        module.save_table = save_table
    return dataclasses.replace(audit, replaced=tuple(new))


def _put(model: nn.Module, path: str, module: nn.Module) -> None:
    parent, _, name = path.rpartition(".")
    setattr(model.get_submodule(parent), name, module)


def _compare(before: Sequence[Tensor], after: Sequence[Tensor], table_error: float) -> None:
    if [(x.shape, x.dtype) for x in before] != [(x.shape, x.dtype) for x in after]:
        raise ValueError("its output has other shapes or dtypes")
    for old, new in zip(before, after, strict=True):
        size = float(old.nan_to_num(0, 0, 0).abs().max()) if old.is_floating_point() and old.numel() else 0.0
        allowed = 2 * noise(old) + _AMPLIFICATION * min(table_error, 1e-3) * size
        if not torch.isclose(new, old, rtol=0, atol=allowed, equal_nan=True).all():
            raise ValueError(f"its output differs by {float((new.double() - old.double()).abs().max()):.2g}")
