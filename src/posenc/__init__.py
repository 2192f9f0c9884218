"""Exact position encodings for PyTorch Transformers."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

# Names load on first use, because the command line lives in this package and --help must not wait for torch.
_MODULES = ("checks", "compat", "functional", "lab", "migrate", "plot", "positions", "pretrained", "scaling", "testing")
_HOMES = {
    **dict.fromkeys(("backends", "set_backend", "use_backend"), "posenc._ops.backends"),
    **dict.fromkeys(("clear_tables", "set_table_limit", "table_bytes"), "posenc._ops.table_cache"),
    **dict.fromkeys(("attach", "audit", "detach", "replace"), "posenc.migrate"),
}

__all__ = [
    "SCHEMES",
    "ALiBi",
    "Additive",
    "CappedRotary",
    "Compose",
    "ContinuousGridBias",
    "DecomposedBias",
    "Disentangled",
    "Encoding",
    "FourierFeatures",
    "GridBias",
    "GridBiasBase",
    "IndexColumn",
    "Learned",
    "LearnedGrid",
    "ModelSpec",
    "MultiAxisRotary",
    "ProfileBias",
    "QueryTemperature",
    "ReRoPE",
    "RelativeBias",
    "Rotary",
    "RotaryBase",
    "SelfExtend",
    "ShawBias",
    "Sinusoidal",
    "SinusoidalGrid",
    "T5Bias",
    "TransformerXL",
    "attach",
    "audit",
    "backends",
    "build",
    "checks",
    "clear_tables",
    "compat",
    "detach",
    "functional",
    "positions",
    "register",
    "registered_schemes",
    "replace",
    "scaling",
    "set_backend",
    "set_table_limit",
    "table_bytes",
    "use_backend",
]

if TYPE_CHECKING:
    from posenc import checks, compat, functional, positions, scaling
    from posenc import lab as lab
    from posenc._ops.backends import backends, set_backend, use_backend
    from posenc._ops.table_cache import clear_tables, set_table_limit, table_bytes
    from posenc.encodings import *
    from posenc.migrate import attach, audit, detach, replace
else:

    def __getattr__(name: str) -> Any:
        if name in _MODULES:
            return importlib.import_module(f"posenc.{name}")
        if name not in __all__:
            raise AttributeError(f"module 'posenc' has no attribute {name!r}")
        home = importlib.import_module(_HOMES.get(name, "posenc.encodings"))
        globals()[name] = getattr(home, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__all__, "__version__"})
