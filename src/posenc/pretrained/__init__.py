"""The positions of pretrained models: read them, measure them and extend them.

A `model` is a name on the Hugging Face hub, or a folder. Only safetensors are read, and no code of a model's is run.
"""

from posenc.pretrained.engines import Verdict
from posenc.pretrained.evaluation import Evaluation, Score, evaluate
from posenc.pretrained.extension import Extension, extend
from posenc.pretrained.families import model_types, register_family
from posenc.pretrained.inspection import Finding, Inspection, inspect
from posenc.pretrained.loading import load_model, register_models
from posenc.pretrained.needles import Probe, Rate, Retrieval
from posenc.pretrained.parts import from_config, load
from posenc.pretrained.patching import patch, unpatch
from posenc.pretrained.recommendation import Recommendation
from posenc.pretrained.tables import Identity, identify
from posenc.pretrained.verification import Difference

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
