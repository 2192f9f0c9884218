"""Optional dependencies."""

from importlib.util import find_spec

_EXTRAS = {"matplotlib": "plot", "transformers": "hf", "huggingface_hub": "hf"}


def require(package: str) -> None:
    if find_spec(package) is None:
        raise ImportError(f'this needs {package}; in your clone of posenc, run: pip install ".[{_EXTRAS[package]}]"')
