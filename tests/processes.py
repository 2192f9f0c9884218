"""Running Python in other processes. They talk over loopback only."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent
FSDP_RUNS_ON_CPU = torch.__version__ >= "2.7"
needs_compile_told_from_export = pytest.mark.skipif(torch.__version__ < "2.8", reason="it compiles as it exports")


def python(*arguments, cwd=ROOT, **environment):
    """Standard output, once the process has succeeded."""
    command, environment = [sys.executable, *map(str, arguments)], os.environ | environment
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=280, check=False)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout


def torchrun(*arguments, cwd=ROOT):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    where = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    interface = "lo0" if sys.platform == "darwin" else "lo"
    return python(
        "-m", "torch.distributed.run", *where, *arguments, cwd=cwd, GLOO_SOCKET_IFNAME=interface, OMP_NUM_THREADS="1"
    )
