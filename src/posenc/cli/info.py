import platform

import posenc
from posenc.cli._arguments import Json
from posenc.cli._output import print_json, print_table, say


def info(as_json: Json = False) -> None:
    """Say which backends are live, and why the others are not."""
    import torch

    versions = {"posenc": posenc.__version__, "torch": str(torch.__version__), "python": platform.python_version()}
    found, threads = posenc.backends(), torch.get_num_threads()
    if as_json:
        return print_json(versions | {"threads": threads, "backends": [status._asdict() for status in found]})
    say(", ".join(f"{name} {version}" for name, version in versions.items()) + f"; {threads} threads")
    print_table(("backend", "live", "detail"), [(s.name, "yes" if s.available else "no", s.detail) for s in found])
