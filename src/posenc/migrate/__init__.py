"""Work on a model that you already have: `audit`, `replace`, `attach` and `detach`, which `posenc` exports too."""

from posenc.identify import Identity, identify
from posenc.migrate.attachment import attach, detach
from posenc.migrate.auditing import audit
from posenc.migrate.replacement import Replacement
from posenc.migrate.replacing import replace
from posenc.migrate.report.audit import Audit, Convention, Finding

__all__ = [
    "Audit",
    "Convention",
    "Finding",
    "Identity",
    "Replacement",
    "attach",
    "audit",
    "detach",
    "identify",
    "replace",
]
