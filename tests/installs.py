"""The main job must run outside the checkout, however the package was installed. Arguments name the ways to try."""

import json
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def run(*command, cwd, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=inherited | environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def check(folder, wanted):
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)
    (wheel,), (sdist,) = folder.glob("*-abi3-*.whl"), folder.glob("*.tar.gz")
    venv.create(folder / "env", with_pip=True)  # it gets the package's own dependencies and nothing else
    pip, python, posenc = (folder / "env" / "bin" / name for name in ("pip", "python", "posenc"))
    for name, source, environment in (
        ("wheel", wheel, {}),
        ("sdist", sdist, {}),
        ("git URL", f"git+{ROOT.as_uri()}", {}),
        ("sdist with no compiler", sdist, {"CC": str(folder / "no-compiler")}),
    ):
        if wanted and name not in wanted:
            continue
        run(pip, "install", "--no-cache-dir", "-c", ROOT / "constraints.txt", source, cwd=folder, **environment)
        live = [
            row["name"] for row in json.loads(run(posenc, "info", "--json", cwd=folder))["backends"] if row["available"]
        ]
        assert ("cpu" in live) == (not environment), f"{name}: the live backends are {live}"
        assert "1.341471" in run(posenc, "explain", "the cat sat", cwd=folder)
        run(posenc, "explore", "--no-open", "--force", cwd=folder)
        assert '"explorer/state.js"' in (folder / "explore.html").read_text(encoding="utf-8")
        run(python, "-c", "import posenc.compat, posenc.lab, posenc.pretrained", cwd=folder)
        print(f"{name}: {run(python, ROOT / 'examples' / 'long_sequence.py', cwd=folder)}", end="", flush=True)
        run(pip, "uninstall", "--yes", "posenc", cwd=folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        check(Path(temporary), sys.argv[1:])
