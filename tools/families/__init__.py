"""Derive the table of model families by running each model type of the installed transformers.

A type is built small, with random weights. Rows are proposed from what its forward pass does, and one is kept only if
the encoding that posenc builds from it gives the same tables, queries, keys and biases.
"""

import json
import warnings
from typing import Any

import transformers

from tools.families import leaves, tiny, wrappers
from tools.families.tiny import Refusal


def derive(model_type: str) -> dict[str, Any]:
    """Its entry in the table. The types that it holds must be there already."""
    start = {"model_type": model_type}
    is_wrapper = bool(transformers.CONFIG_MAPPING[model_type].sub_configs)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            tiny.config_of(tiny.runnable(start))
        except Exception as error:
            raise Refusal("transformers cannot build it from its defaults") from error
        return json.loads(json.dumps((wrappers if is_wrapper else leaves).derive(start)))
