import os
import socket
import subprocess
import sys

import pytest

from posenc.lab.comparison import Comparison

SCRIPT = """
import sys
from posenc.cli import main
from posenc.lab.comparison import Settings, compare, training

text, output, *arguments = sys.argv[1:]
settings, schemes = {settings!r}, ["learned", "rotary", "t5"]

# Both ranks stop after the same step, so that the command below has a checkpoint to resume from.
step, training.CHECKPOINT_SECONDS = training.Trainer._step, 0
def stopping(self, model, number):
    if (self.scheme, number) == ("rotary", 3):
        raise InterruptedError
    return step(self, model, number)
training.Trainer._step = stopping
try:
    compare(text, output=output, schemes=schemes, settings=settings)
except InterruptedError:
    training.Trainer._step = step

try:
    compare(text, output=output, schemes=["none"], settings=settings)
except FileExistsError:
    sys.stderr.write("refused on this rank\\n")
main(["compare", text, "-o", output, "--schemes", ",".join(schemes), *arguments])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.slow
def test_two_processes_resume_and_match_one(trial, tiny, text, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT.format(settings=tiny))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    done = subprocess.run(
        [
            *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
            *("--master-addr=127.0.0.1", f"--master-port={port}", script, text, tmp_path / "two"),
            *(f"--{name.removeprefix('num_').replace('_', '-')}={value}" for name, value in vars(tiny).items()),
        ],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Held-out loss") == 1
    assert done.stderr.count("refused on this rank") == 2

    one, two = trial("one", ["learned", "rotary", "t5"]), Comparison.load(tmp_path / "two")
    assert two.environment["processes"] == "2"
    for alone, shared in zip(one.runs, two.runs, strict=True):  # the batch of 5 is split 3 and 2
        assert shared.losses == pytest.approx(alone.losses, abs=1e-5)
        assert dict(shared.curve) == pytest.approx(dict(alone.curve), abs=2e-5)
