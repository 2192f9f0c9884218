"""The reference backend where nothing is tracing: the same maths, written straight into the output.

On the CPU it goes a block of positions at a time, so that its temporaries stay small and in cache.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from posenc._ops import reference
from posenc._ops.angles import Angles, Source, Tables, radians, working_dtype

BLOCK_ELEMENTS = 2**20


def sinusoid(x: Tensor | None, out: Tensor, angles: Angles, layout: str, seq_axis: int, input_scale: float) -> None:
    dtype, dim = working_dtype(out.dtype), out.shape[-1]
    for start, count, block in _blocks(angles, [out], seq_axis, dtype == out.dtype):
        assert isinstance(block, Angles)
        target = out.narrow(seq_axis, start, count)
        if (
            x is None
            and layout == "interleaved"
            and dtype == out.dtype
            and _is_complex_like(target)
            and block.gain == 1
        ):
            angle = radians(block, count, dtype)
            torch.complex(angle.sin(), angle.cos_(), out=_as_complex(target))  # interleaves with no extra copy
            continue
        waves = reference.align(reference.sinusoid(block, count, dim, layout, dtype), out.ndim, seq_axis)
        if x is None:
            target.copy_(waves)
        else:
            torch.add(waves, x.narrow(seq_axis, start, count), alpha=input_scale, out=target)


def rotate(
    xs: Sequence[Tensor], outs: Sequence[Tensor], source: Source, interleaved: bool, seq_axis: int, inverse: bool
) -> None:
    dtype = working_dtype(xs[0].dtype)
    direct = dtype == xs[0].dtype and outs[0] is not xs[0]
    for start, count, block in _blocks(source, xs, seq_axis, direct):
        cos, sin = reference.cos_sin(block, count, dtype)
        for x, out in zip(xs, outs, strict=True):
            cos_x, sin_x = (reference.align(part, x.ndim, seq_axis) for part in (cos, -sin if inverse else sin))
            target = out.narrow(seq_axis, start, count)
            _rotate_block(target if out is x else x.narrow(seq_axis, start, count), target, cos_x, sin_x, interleaved)


def _rotate_block(x: Tensor, out: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> None:
    pairs = cos.shape[-1]
    if 2 * pairs < x.shape[-1] and out is not x:
        out[..., 2 * pairs :] = x[..., 2 * pairs :]
    if interleaved and x.dtype == cos.dtype and _is_complex_like(x) and _is_complex_like(out):
        torch.mul(_as_complex(x)[..., :pairs], torch.complex(cos, sin), out=_as_complex(out)[..., :pairs])
        return
    u, v = reference.split_pairs(x, pairs, interleaved)
    out_u, out_v = reference.split_pairs(out, pairs, interleaved)
    if x.dtype == cos.dtype and out is not x:
        # One pass along whole rows is much faster than two along half rows.
        torch.mul(x[..., : 2 * pairs], reference.join_pairs(cos, cos, interleaved), out=out[..., : 2 * pairs])
        out_u.addcmul_(v, sin, value=-1)
        out_v.addcmul_(u, sin)
        return
    u_cos, u_sin = u * cos, u * sin  # in float32, and before u is overwritten
    torch.addcmul(u_cos, v, sin, value=-1, out=out_u)
    torch.addcmul(u_sin, v, cos, out=out_v)


def _is_complex_like(x: Tensor) -> bool:
    even = all(n % 2 == 0 for n in (x.shape[-1], x.storage_offset(), *x.stride()[:-1]))
    return even and (x.is_cpu or x.is_cuda)


def _as_complex(x: Tensor) -> Tensor:
    return torch.view_as_complex(x.unflatten(-1, (-1, 2)))


def _blocks(source: Source, xs: Sequence[Tensor], seq_axis: int, direct: bool) -> Iterator[tuple[int, int, Source]]:
    """Cut the positions up. If `direct`, the only temporaries are the angles; otherwise they are as big as `xs`."""
    length = xs[0].shape[seq_axis]
    per_token = source.cos if isinstance(source, Tables) else source.positions
    rows = 1 if per_token is None else len(per_token)
    per_position = rows * xs[0].shape[-1] if direct else max(x.numel() for x in xs) // length
    step = max(1, BLOCK_ELEMENTS // per_position) if xs[0].is_cpu else length
    for start in range(0, length, step):
        count, span = min(step, length - start), slice(start, start + step)
        if count == length:
            yield start, count, source
        elif isinstance(source, Tables):
            yield start, count, Tables(source.cos[:, span], source.sin[:, span])
        elif source.positions is None:
            yield start, count, source._replace(offset=source.offset + start)
        else:
            yield start, count, source._replace(positions=source.positions[:, span])
