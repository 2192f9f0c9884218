"""What users stored with release 0.2.0 gives what it gave."""

import copy
import pickle

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from posenc.pretrained import load_model
from tests.released.v0_2.cases import HERE, METHODS, logits, result

RESULTS = load_file(HERE / "results.safetensors")


@pytest.fixture(scope="module")
def models():
    return pickle.loads((HERE / "models.pickle").read_bytes())


@pytest.mark.parametrize("name", sorted(RESULTS.keys() - set(METHODS)))
def test_a_pickled_model(name, models):
    model = models[name]
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.load_state_dict(model.state_dict())
        assert_close(result(name, twin), RESULTS[name])


@pytest.mark.parametrize("method", METHODS)
def test_an_extended_folder_and_its_saved_copy(method, tmp_path):
    model = load_model(HERE / method)
    assert_close(logits(model), RESULTS[method])
    model.save_pretrained(tmp_path)
    assert_close(logits(load_model(tmp_path)), RESULTS[method])
