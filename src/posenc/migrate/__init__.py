"""Work on a model that you already have: `audit`, `replace`, `attach` and `detach`, which `posenc` exports too."""

from posenc.identify import Identity, identify
from posenc.migrate.attachment import attach, detach
from posenc.migrate.auditing import audit
from posenc.migrate.dropping_in import drop_in
from posenc.migrate.replacement import Replacement
from posenc.migrate.replacing import replace
from posenc.migrate.report.result import Audit, Convention, Finding, Layer

__all__ = [
    "Audit",
    "Convention",
    "Finding",
    "Identity",
    "Layer",
    "Replacement",
    "attach",
    "audit",
    "detach",
    "drop_in",
    "identify",
    "replace",
]
