"""The positions of pretrained models: read them, measure them and extend them.

A `model` is a name on the Hugging Face hub, or a folder. Only safetensors are read, and no code of a model's is run.
"""

from posenc.pretrained.describe.families import model_types, register_family
from posenc.pretrained.describe.inspection import Finding, Inspection, inspect
from posenc.pretrained.describe.parts import from_config, load
from posenc.pretrained.describe.tables import Identity, identify
from posenc.pretrained.evaluation.evaluating import Evaluation, Score, evaluate
from posenc.pretrained.evaluation.needles import Probe, Rate, Retrieval
from posenc.pretrained.evaluation.recommendation import Recommendation
from posenc.pretrained.extension.engines import Verdict
from posenc.pretrained.extension.extending import Extension, extend
from posenc.pretrained.extension.verify import Difference
from posenc.pretrained.runtime.loading import load_model, register_models
from posenc.pretrained.runtime.patching import patch, unpatch

__all__ = [
    "Difference",
    "Evaluation",
    "Extension",
    "Finding",
    "Identity",
    "Inspection",
    "Probe",
    "Rate",
    "Recommendation",
    "Retrieval",
    "Score",
    "Verdict",
    "evaluate",
    "extend",
    "from_config",
    "identify",
    "inspect",
    "load",
    "load_model",
    "model_types",
    "patch",
    "register_family",
    "register_models",
    "unpatch",
]
