"""Optional dependencies."""

import functools
import re
from importlib.metadata import version
from importlib.util import find_spec

_EXTRAS = {"matplotlib": "plot", "transformers": "hf", "huggingface_hub": "hf"}
#: The first release that works, and the first that is not known to, as in pyproject.toml.
RANGES = {"transformers": ((5, 19), (6, 0))}


def require(package: str) -> None:
    if find_spec(package) is None:
        raise ImportError(f'this needs {package}; in your clone of posenc, run: pip install ".[{_EXTRAS[package]}]"')
    if package in RANGES:
        _check_release(package)


@functools.cache
def _check_release(package: str) -> None:
    found, (first, end) = version(package), RANGES[package]
    if not first <= tuple(map(int, re.findall(r"\d+", found)[:2])) < end:
        wanted = f"{package}>={first[0]}.{first[1]},<{end[0]}.{end[1]}"
        raise ImportError(f'this needs {wanted}, but {found} is installed; run: pip install "{wanted}"')
