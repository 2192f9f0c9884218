"""Writing a table of any length to a file, a block at a time."""

import io
import json
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import posenc
from posenc import _files, checks
from posenc._progress import ProgressCallback, silent

BLOCK_VALUES = 2**20


def write_table(
    encoding: posenc.Sinusoidal,
    length: int,
    path: str | Path,
    *,
    offset: int = 0,
    dtype: torch.dtype = torch.float32,
    overwrite: bool = False,
    report: ProgressCallback = silent,
) -> int:
    """Write `encoding.table(length)` as .npy, .safetensors (one tensor, `table`) or .csv (no header), in blocks.

    The file is complete or absent. Returns its size in bytes.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     write_table(posenc.Sinusoidal(4), 100, f"{folder}/table.npy")
        1728
    """
    path = Path(path)
    length = checks.integer("length", length, 0)
    dtype = checks.float_dtype(dtype)
    checks.elements("a table", length, encoding.dim)
    header, pack = _format(path, (length, encoding.dim), dtype)

    def block(first: int, count: int) -> bytes:
        return pack(encoding.table(count, offset=offset + first, dtype=dtype, device="cpu"))

    # Rows of text vary in length, so measure a spread of them.
    samples = [len(block(first, 1)) for first in range(0, length, max(1, length // 16))]
    needed = len(header) + sum(samples) * length // max(1, len(samples))
    step = max(1, BLOCK_VALUES // encoding.dim)
    with _files.atomic(path, overwrite=overwrite) as partial, partial.open("wb") as file:
        free = shutil.disk_usage(path.parent).free
        if needed > free:
            raise OSError(f"{path} would take {needed:,} bytes, but its disk has {free:,} free")
        file.write(header)
        for first in range(0, length, step):
            file.write(block(first, min(step, length - first)))
            if length > step:
                report(path.name, min(first + step, length), length)
        return file.tell()


def _format(path: Path, shape: tuple[int, int], dtype: torch.dtype) -> tuple[bytes, Callable[[Tensor], bytes]]:
    """The header, and what turns a block of rows into bytes."""
    suffix = path.suffix.lower()
    if suffix == ".csv":
        return b"", _text
    if suffix == ".npy":
        if dtype == torch.bfloat16:
            raise ValueError(".npy has no bfloat16; write .safetensors, or choose another dtype")
        description = {"descr": f"<f{dtype.itemsize}", "fortran_order": False, "shape": shape}
        buffer = io.BytesIO()
        np.lib.format.write_array_header_1_0(buffer, description)
        return buffer.getvalue(), _raw
    if suffix == ".safetensors":
        # The safetensors library wants the whole tensor in memory. The format is a length, JSON, and the raw values.
        code = "BF16" if dtype == torch.bfloat16 else f"F{8 * dtype.itemsize}"
        span = [0, shape[0] * shape[1] * dtype.itemsize]
        text = json.dumps({"table": {"dtype": code, "shape": shape, "data_offsets": span}})
        text += " " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text.encode(), _raw
    raise ValueError(f"cannot tell a table format from the name {path}; end it in .npy, .safetensors or .csv")


def _raw(rows: Tensor) -> bytes:
    return rows.view(torch.uint8).numpy().tobytes()


def _text(rows: Tensor) -> bytes:
    digits = "%.17g" if rows.dtype == torch.float64 else "%.9g"  # enough to read back the same bits
    buffer = io.BytesIO()
    np.savetxt(buffer, rows.double().numpy(), fmt=digits, delimiter=",")
    return buffer.getvalue()
