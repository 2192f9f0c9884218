"""Write the table again: `python -m tools.families`, or with model types, only their entries."""

import argparse
import json
import multiprocessing
import os
import resource
import signal
import sys
import time
import traceback
from pathlib import Path
from typing import Any

import torch
import transformers

from posenc import _files
from posenc.pretrained.describe import families
from tools.families import derive
from tools.families.tiny import Refusal

TABLE = Path(families.__file__).with_name("table.json")
_SECONDS, _BYTES = 90, 8 * 2**30


class _Timeout(BaseException):
    """Not an Exception, which a probe would take for its answer."""


def _give_up(*_: Any) -> None:
    raise _Timeout


def _attempt(model_type: str) -> tuple[str, dict[str, Any] | str, str]:
    """Its entry or the reason for refusing it, and a line for the log."""
    resource.setrlimit(resource.RLIMIT_DATA, (_BYTES, _BYTES))
    signal.signal(signal.SIGALRM, _give_up)
    signal.alarm(_SECONDS)
    began, detail = time.monotonic(), ""
    try:
        result = derive(model_type)
    except Refusal as refusal:
        result, detail = str(refusal), repr(refusal.__cause__ or "")
    except (Exception, _Timeout) as error:
        place = [frame for frame in traceback.extract_tb(error.__traceback__) if "tools" in frame.filename][-1]
        result, detail = "posenc could not check it", f"{error!r} at {Path(place.filename).name}:{place.lineno}"
    signal.alarm(0)
    outcome = result if isinstance(result, str) else "listed"
    return model_type, result, f"{model_type} ({time.monotonic() - began:.1f} s): {outcome} {detail[:300]}"


def _depth(model_type: str) -> int:
    """How deeply it nests other models, which must be derived first."""
    kind = transformers.CONFIG_MAPPING[model_type]
    inner = [spec.model_type for spec in kind.sub_configs_defaults.values()]
    known = [name for name in inner if name in transformers.CONFIG_MAPPING and name != model_type]
    return 1 + max(map(_depth, known), default=0) if kind.sub_configs else 0


def _write(results: dict[str, Any]) -> None:
    """A line for each type or reason, so that a change shows in a diff."""
    refused: dict[str, list[str]] = {}
    for name in sorted(results):
        if isinstance(results[name], str):
            refused.setdefault(results[name], []).append(name)
    listed = {name: entry for name, entry in results.items() if not isinstance(entry, str)}

    def lines(entries: dict[str, Any]) -> str:
        return ",\n".join(f'"{key}":{json.dumps(entries[key], separators=(",", ":"))}' for key in sorted(entries))

    version = f'"transformers":"{transformers.__version__}"'
    with _files.atomic(TABLE, overwrite=True) as partial:
        partial.write_text(f'{{{version},\n"families":{{\n{lines(listed)}\n}},\n"refused":{{\n{lines(refused)}\n}}}}\n')
    families._table.cache_clear()
    families._listed.cache_clear()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    table = json.loads(TABLE.read_bytes())
    results = table["families"] | {name: reason for reason, names in table["refused"].items() for name in names}
    results = {name: result for name, result in results.items() if name in transformers.CONFIG_MAPPING}
    depths = {name: _depth(name) for name in options.model_types or transformers.CONFIG_MAPPING}
    torch.set_num_threads(1)
    derive("llama")  # what this imports, each process then inherits
    for depth in sorted(set(depths.values())):
        # A new process for each type, since one that runs out of memory spoils those after it.
        with multiprocessing.get_context("fork").Pool(options.jobs, maxtasksperchild=1) as pool:
            for name, result, line in pool.imap_unordered(_attempt, [name for name in depths if depths[name] == depth]):
                results[name] = result
                print(line, file=sys.stderr, flush=True)
        _write(results)
    print(f"{len(families.model_types())} model types are listed")


if __name__ == "__main__":
    main()
