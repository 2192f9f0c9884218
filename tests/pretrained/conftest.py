import re

import pytest
import transformers

from posenc.pretrained.describe import families

#: The tests that hold only for the release which the table was derived from, and why.
ONLY_THAT_RELEASE = {
    r"test_running_the_model_gives|test_every_type_of_transformers": "each release has a table of its own",
    r"(test_defaults|test_families|test_loading|test_methods|test_patching).*\bgptj": (
        "in older releases GPT-J has no rotary module, and patch refuses it"
    ),
    r"test_spellings\[phi3-changes10": "older releases cannot read Phi-3's su",
    r"\[ergo-": "older releases lack the type",
}


@pytest.fixture(autouse=True)
def _other_releases(request):
    """Those that `make test-transformers` puts in front of the pinned one."""
    if "site-packages" in transformers.__file__ or transformers.__version__ == families._table()["transformers"]:
        return
    for pattern, reason in ONLY_THAT_RELEASE.items():
        if re.search(pattern, request.node.nodeid):
            pytest.skip(reason)


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
