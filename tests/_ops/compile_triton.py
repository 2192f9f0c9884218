"""Compile the Triton kernel for cards that are not here, and print what came out as JSON.

test_triton.py runs this in a process of its own, since Triton either interprets or compiles for the life of a process.
Calls take their usual way through posenc and Triton's argument binding, and stop short of the launch.
"""

import json
import re
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import torch

import posenc
from posenc import functional


def calls():
    def blank(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype)

    q, k, x = blank(4, 32, 4096, 128), blank(4, 8, 4096, 128), blank(32, 2048, 1024)
    rope, gptj, pe = posenc.Rotary(128), posenc.Rotary(128, layout="interleaved"), posenc.Sinusoidal(1024)
    positions, table, double = torch.arange(4096).expand(4, -1), torch.empty(4096, 64), torch.float64
    return {
        "half": lambda: rope.rotate(q, k),
        "interleaved": lambda: gptj.rotate(q, k, positions),
        "add": lambda: pe(x),
        "ready tables": lambda: functional.rotate(q, table, table),
        "table": lambda: posenc.Sinusoidal(7, layout="cos_sin", odd="pad").table(9, dtype=torch.float16),
        "three fractional axes": lambda: posenc.MultiAxisRotary(24, 3)(torch.empty(5, 24), torch.empty(5, 3)),
        "float64": lambda: posenc.Sinusoidal(5)(blank(3, 5, dtype=double), blank(3, dtype=double)),
    }


def every_size():
    """Sizes that are 1, a multiple of 16 and neither, offsets on both sides of 2^31, and positions at odd addresses."""
    rope, pe = posenc.Rotary(128, layout="interleaved"), posenc.Sinusoidal(1024)
    for batch in (1, 2, 16, 33):
        for length, offset in ((1, 0), (1, 1), (7, 16), (16, 2**31), (100, 2**40)):
            q, k = (torch.empty(batch, length, heads, 128, dtype=torch.bfloat16).transpose(1, 2) for heads in (32, 8))
            positions = torch.zeros(batch, batch + length, dtype=torch.int64)[:, batch:]
            rope.rotate(q, k, positions, offset=offset)
            rope.rotate(q.contiguous(), k.contiguous(), positions[0], inplace=True)
            pe(torch.empty(batch, length, 1024, dtype=torch.bfloat16), offset=offset)


def main():
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    with mock.patch("torch.cuda.is_available", return_value=True):
        from posenc._ops.engines import triton as engine
    kernels, run = [], engine.encode.run
    engine.serves = lambda x: True
    engine.encode.run = lambda *arguments, warmup, **options: kernels.append(run(*arguments, warmup=True, **options))
    posenc.set_backend("triton")

    report = {}
    for architecture in (80, 90):
        driver.set_active(
            SimpleNamespace(
                get_current_device=lambda number=architecture: number,
                get_current_stream=lambda device: 0,
                get_current_target=lambda number=architecture: GPUTarget("cuda", number, 32),
            )
        )
        found = report[f"sm_{architecture}"] = {}
        for name, call in calls().items():
            call()
            ptx = (kernel := kernels.pop()).asm["ptx"]
            found[name] = {
                "target": re.search(r"\.target (\w+)", ptx)[1],
                "binary": kernel.asm["cubin"][:4].hex(),
                "shared": kernel.metadata.shared,
                "instructions": Counter(re.findall(r"\b[a-z0-9]+(?:\.\w+)+", ptx)),
            }
    every_size()
    print(json.dumps(report | {"calls": len(kernels), "kernels": len({kernel.hash for kernel in kernels})}))


if __name__ == "__main__":
    main()
