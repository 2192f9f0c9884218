"""One Triton kernel for the table, the fused add and the rotation. angles.py explains phases and turns.

A tensor is seen as (rows, heads, length, width), where the heads share their angles, and its tokens are numbered
across the rows. A program takes a tile of heads × tokens × pairs of channels. It asks for its data first, works out the
tile's tokens × pairs angles while that is on its way, and applies them to each head.
"""

# Triton reads annotations as the types of machine arguments, and tensors have none that mypy could check.
# mypy: disable-error-code="assignment, import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"

import inspect

import triton
import triton.language as tl

from posenc import checks
from posenc._ops import angles

VERSION = triton.__version__
if [int(part) for part in VERSION.split(".")[:2]] < [3, 6]:
    raise ImportError(f"Triton {VERSION} is older than 3.6, which comes with torch 2.10")

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
MAX_POSITION = tl.constexpr(float(checks.MAX_POSITION))
RADIANS_PER_PHASE = tl.constexpr(angles.RADIANS_PER_PHASE)


def _for_any_size(kernel):
    """Left alone, Triton compiles again when an integer becomes 1 or a multiple of 16, or an address unaligned."""
    integers = [name for name, kind in inspect.get_annotations(kernel).items() if kind is tl.int32 or kind is tl.int64]
    return triton.jit(kernel, do_not_specialize=integers, do_not_specialize_on_alignment=["positions"])


# fmt: off
@_for_any_size
def encode(
    x, out, tokens: tl.int64, heads: tl.int64, groups: tl.int32,
    x_row: tl.int64, x_head: tl.int64, x_token: tl.int64, out_row: tl.int64, out_head: tl.int64, out_token: tl.int64,
    k, k_out, k_tokens: tl.int64, k_heads: tl.int64, k_groups: tl.int32,
    k_row: tl.int64, k_head: tl.int64, k_token: tl.int64, k_out_row: tl.int64, k_out_head: tl.int64,
    k_out_token: tl.int64,
    k_start: tl.int32, length: tl.int64, pairs: tl.int32, width: tl.int32, blocks: tl.int32,
    turns, positions, cosines, sines, source_row: tl.int64, source_token: tl.int64, source_axis: tl.int64,
    turns_row: tl.int32, offset: tl.int64, cos_gain: tl.float64, sin_gain: tl.float64, input_scale: tl.float64,
    AXES: tl.constexpr, OPERATION: tl.constexpr, LAYOUT: tl.constexpr,
    UNIT: tl.constexpr, HEADS: tl.constexpr, TOKENS: tl.constexpr, PAIRS: tl.constexpr,
):
    # fmt: on
    """Programs before `k_start` go from `x` to `out`, and the others from `k` to `k_out`.

    Names such as `x_row` are strides. Those of the data, and `pairs` and `width`, count in multiples of `UNIT`
    elements, which is how the compiler knows that it may use vector loads. The angles come from `cosines` and `sines`
    if there are any, or else from `turns` and `positions`; the `source_` strides belong to the tables or positions.
    """
    WIDE: tl.constexpr = tl.float64 if out.dtype.element_ty == tl.float64 else tl.float32
    program = tl.program_id(0)
    if program >= k_start:
        program, x, out, tokens, heads, groups = program - k_start, k, k_out, k_tokens, k_heads, k_groups
        x_row, x_head, x_token = k_row, k_head, k_token
        out_row, out_head, out_token = k_out_row, k_out_head, k_out_token
    pairs, width = pairs * UNIT, width * UNIT
    if turns is not None and LAYOUT == "interleaved":
        # Triton shares a tile out among threads by its shape. Loaded in any shape but that of the data, the turns would
        # send the data through shared memory to meet them, so here they come in halves, one for each channel.
        turns = turns.to(tl.pointer_type(tl.int32))

    # Neighbouring programs take neighbouring channels, then heads, then tokens.
    start, tile = program % blocks * PAIRS, program // blocks
    head = (tile % groups).to(tl.int64) * HEADS
    token = (tile // groups).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    is_token, row = token < tokens, token // length
    token, heads = token - row * length, heads - head
    x += (row * x_row + token * x_token + head * x_head) * UNIT
    out += (row * out_row + token * out_token + head * out_head) * UNIT
    x_head, out_head, scale = x_head * UNIT, out_head * UNIT, tl.full((), input_scale, WIDE)
    pair = start + tl.arange(0, PAIRS)[None, :]
    channel = 2 * start + tl.arange(0, 2 * PAIRS)[None, :]

    if start >= pairs:  # the channels that no pair covers
        channel += 2 * (pairs - (pairs + PAIRS - 1) // PAIRS * PAIRS)
        inside = is_token & (channel < width)
        if OPERATION == "table":
            _write(out + channel, tl.full(inside.shape, 0, WIDE), inside)
        else:
            rest = _load_heads(x + channel, x_head, inside, heads, HEADS)
            for h in tl.static_range(HEADS):
                if h < heads:
                    _write(out + channel + h * out_head, _widen(rest[h], WIDE) * scale, inside)
    else:
        # An odd width may cut the last pair short.
        if LAYOUT == "interleaved":
            inside = is_token & (channel < tl.minimum(2 * pairs, width))
            if OPERATION != "table":
                both = _load_heads(x + channel, x_head, inside, heads, HEADS)
        else:
            u_inside, v_inside = is_token & (pair < pairs), is_token & (pair < tl.minimum(pairs, width - pairs))
            if OPERATION != "table":
                us = _load_heads(x + pair, x_head, u_inside, heads, HEADS)
                vs = _load_heads(x + pairs + pair, x_head, v_inside, heads, HEADS)

        at = row * source_row + token * source_token
        if cosines is not None:
            at, known = at * UNIT + pair, is_token & (pair < pairs)
            cos, sin = _widen(tl.load(cosines + at, known), WIDE), _widen(tl.load(sines + at, known), WIDE)
        else:
            column, line = (channel, 2 * pairs) if LAYOUT == "interleaved" else (pair, pairs)
            fine, known = turns + row * turns_row * line + column, is_token & (column < line)
            if positions is None:
                cos, sin = _cos_sin((token + offset) * _load_turns(fine, known), WIDE)
            else:
                cos, sin = _cos_sin_at(positions + at, source_axis, is_token, offset, fine, line, known, AXES, WIDE)
        cos, sin = cos * tl.full((), cos_gain, WIDE), sin * tl.full((), sin_gain, WIDE)

        for h in tl.static_range(HEADS):
            if h < heads:
                first, second = (cos, sin) if LAYOUT == "cos_sin" else (sin, cos)
                if OPERATION != "table":
                    if LAYOUT == "interleaved":
                        u, v = tl.split(tl.reshape(_widen(both[h], WIDE), (TOKENS, PAIRS, 2)))
                    else:
                        u, v = _widen(us[h], WIDE), _widen(vs[h], WIDE)
                    if OPERATION == "rotate":
                        first, second = u * cos - v * sin, u * sin + v * cos
                    else:
                        first, second = u * scale + first, v * scale + second
                target = out + h * out_head
                if LAYOUT == "interleaved":
                    _write(target + channel, tl.reshape(tl.join(first, second), (TOKENS, 2 * PAIRS)), inside)
                else:
                    _write(target + pair, first, u_inside)
                    _write(target + pairs + pair, second, v_inside)


@triton.jit
def _load_heads(pointers, stride, mask, heads, HEADS: tl.constexpr):
    """A tuple of tiles. Given one tile with an axis of heads, Triton 3.6 has the threads of each repeat the angles."""
    tiles, heads = (), tl.full((1, 1), heads, tl.int64)  # the interpreter cannot broadcast a comparison of scalars
    for h in tl.static_range(HEADS):
        tiles += (tl.load(pointers + h * stride, mask & (h < heads)),)
    return tiles


@triton.jit
def _load_turns(pointers, mask):
    turns = tl.load(pointers, mask, 0)
    if turns.dtype.is_int32():
        low, high = tl.split(tl.reshape(turns, (turns.shape[0], turns.shape[1] // 2, 2)))
        turns = high.to(tl.int64) << 32 | low.to(tl.uint32, bitcast=True).to(tl.int64)
    return turns


@triton.jit
def _cos_sin_at(positions, axis_stride, is_token, offset, turns, line, known, AXES: tl.constexpr, WIDE: tl.constexpr):
    """Sum the phases over the axes. A fractional position that is NaN or beyond the limit gives NaN."""
    FRACTIONAL: tl.constexpr = positions.dtype.element_ty != tl.int64
    phase, valid = tl.full((), 0, tl.int64), is_token
    for axis in tl.static_range(AXES):
        whole, fine = tl.load(positions, is_token, 0), _load_turns(turns + axis * line, known)
        if FRACTIONAL:
            valid &= tl.abs(whole) < MAX_POSITION
            position = tl.where(valid, whole, 0).to(tl.float64)
            whole, coarse = position.to(tl.int64), _load_turns(turns + (AXES + axis) * line, known)
            rate = coarse.to(tl.float64) * 2.0**-33 + (fine & 0x7FFFFFFF).to(tl.float64) * 2.0**-64
            turned = (position - whole.to(tl.float64)) * rate
            phase += ((turned - tl.floor(turned)) * 2.0**62).to(tl.int64) << 2
        phase += (whole + offset) * fine
        positions += axis_stride
    cos, sin = _cos_sin(phase, WIDE)
    if FRACTIONAL:
        cos, sin = tl.where(valid, cos, float("nan")), tl.where(valid, sin, float("nan"))
    return cos, sin


@triton.jit
def _cos_sin(phase, WIDE: tl.constexpr):
    # Take off the nearest quarter turn, which leaves |x| <= π/4.
    quarter = (phase + (1 << 61)) >> 62
    x = (phase - (quarter << 62)).to(WIDE) * RADIANS_PER_PHASE
    if WIDE.is_fp64():
        cos, sin = tl.cos(x), tl.sin(x)
    else:
        # Taylor series; the first terms left out are below 2e-9. The interpreter runs the same sums as a card.
        z = x * x
        cos = 1 + z * (-1 / 2 + z * (1 / 24 + z * (-1 / 720 + z * (1 / 40320 + z * (-1 / 3628800)))))
        sin = x + x * z * (-1 / 6 + z * (1 / 120 + z * (-1 / 5040 + z * (1 / 362880))))
    # A quarter turn takes (cos, sin) to (−sin, cos), and a half turn to (−cos, −sin).
    quarter = quarter.to(tl.int32)
    odd, sign = (quarter & 1) != 0, tl.where(quarter < 0, -1.0, 1.0)
    return tl.where(odd, -sin, cos) * sign, tl.where(odd, cos, sin) * sign


# The interpreter's casts to and from bfloat16 truncate and mangle subnormals, so there they are spelt out in bits.


@triton.jit
def _widen(values, WIDE: tl.constexpr):
    if INTERPRETED and values.dtype.is_bf16():
        values = (values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return values.to(WIDE)


@triton.jit
def _write(pointers, values, mask):
    if INTERPRETED and pointers.dtype.element_ty.is_bf16():
        bits = values.to(tl.uint32, bitcast=True)
        bits = tl.where(values == values, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FFF)
        values = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask)
