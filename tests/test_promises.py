"""What every scheme must survive: `check_encoding` on every backend, and what it leaves out.

`every_callable` marks the tests of calling a module on one tensor, which the biases do not offer.
"""

import io
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from inspect import signature

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import posenc
from posenc.testing import check_encoding
from tests.oracle import close
from tests.schemes import (
    CALLABLE,
    DIM,
    FLOATS,
    HEAD_DIM,
    HEADS,
    MODEL,
    SCHEMES,
    WHOLE,
    Block,
    call,
    place,
    trainable,
    width,
)

every_scheme = pytest.mark.parametrize("name", SCHEMES)
every_callable = pytest.mark.parametrize("name", CALLABLE)
ROWS = [[0, 1, 2, 3, 4], [50, 6, 7, 90, 9]]


@every_scheme
def test_check_encoding(name, backend, device):
    check_encoding(lambda model: SCHEMES[name](), model=MODEL, device=device, skip=["compile"])  # see stack/


@every_callable
@pytest.mark.parametrize("dtype", FLOATS)
def test_result_has_the_input_dtype_and_is_rounded_once(name, dtype, backend):
    pe, positions = SCHEMES[name](), torch.tensor(ROWS)
    x = torch.randn(2, 5, width(pe)).to(dtype)
    out = call(pe, x, positions)
    with posenc.use_backend("reference"):
        exact = call(pe, x.double(), positions)
    assert (out.dtype, out.device) == (dtype, x.device)
    arithmetic = 1e-13 if dtype == torch.float64 else 2e-6
    close(out, exact, arithmetic + exact.abs() * torch.finfo(dtype).eps / 2)


@every_callable
def test_position_forms_agree(name, backend):
    pe = SCHEMES[name]()
    x, counted = torch.randn(2, 3, 5, width(pe)), torch.arange(5)
    expected = pe(x, place(pe, 5, counted) + 3)
    for positions in (counted, counted[None], counted.expand(2, 5), counted.int(), counted.to(torch.uint8)):
        close(call(pe, x, positions, offset=3), expected)
    close(call(pe, x, offset=3), expected)
    close(call(pe, x, offset=torch.tensor(3)), expected)
    assert not torch.allclose(call(pe, x), expected)


@every_callable
@pytest.mark.parametrize("shape", [(1,), (7,), (2, 3, 2, 7), (0,), (2, 0), (0, 7)])
def test_any_leading_dimensions(name, shape, backend):
    pe = SCHEMES[name]()
    x = torch.randn(*shape, width(pe))
    out = call(pe, x)
    assert out.shape == (*shape, width(pe) + pe.extra_channels)
    if x.numel():
        close(out.flatten(0, -2)[-shape[-1] :], call(pe, x.flatten(0, -2)[-shape[-1] :]))


@pytest.mark.parametrize("name", [name for name in SCHEMES if "seq_dim" in signature(type(SCHEMES[name]())).parameters])
@pytest.mark.parametrize("seq_dim", [0, 1, -3])
def test_seq_dim(name, seq_dim, backend):
    pe = SCHEMES[name]()
    options = {key: value for key, value in pe.get_options().items() if key in signature(type(pe)).parameters}
    moved = type(pe)(**options | {"seq_dim": seq_dim})
    moved.load_state_dict(pe.state_dict())
    x = torch.randn(2, 3, 5, width(pe))
    for positions in (None, place(pe, 5, torch.tensor(ROWS))):
        close(moved(x.movedim(2, seq_dim), positions).movedim(seq_dim, 2), pe(x, positions))


@every_callable
def test_strides_do_not_matter_and_inputs_are_kept(name, backend):
    pe = SCHEMES[name]()
    d = width(pe)
    fused = torch.randn(2, 5, 3, 3 * d)
    before = fused.clone()
    views = (
        fused[..., d : 2 * d].transpose(1, 2),
        fused[..., ::3].transpose(1, 2),
        fused[:, :, 0, 1 : d + 1],
        fused[:1, :, 0, :d].expand(2, 5, d),
        fused.flatten().as_strided((2, 5, d), (2, 1, 1)),
        torch._neg_view(fused[:, :, 0, :d]) if backend == "reference" else fused[:, :, 0, :d],
    )
    for x in views:
        close(call(pe, x, torch.tensor(ROWS)), call(pe, x.contiguous(), torch.tensor(ROWS)))
    assert torch.equal(fused, before)


@every_callable
def test_results_do_not_alias_the_module(name, backend):
    pe = SCHEMES[name]()
    x, positions = torch.zeros(1, 5, width(pe)), place(pe, 5, torch.arange(5))
    expected = call(pe, x + 1)
    with torch.no_grad():
        call(pe, x).fill_(9)
        for method in ("cos_sin", "encode", "factors"):
            for tensor in tree_leaves(getattr(pe, method)(positions)) if hasattr(pe, method) else ():
                tensor.fill_(9)
        if hasattr(pe, "table") and name != "fourier":
            pe.table(*{posenc.LearnedGrid: (), posenc.SinusoidalGrid: ((2, 3),)}.get(type(pe), (5,))).fill_(9)
    assert torch.equal(call(pe, x + 1), expected)


@every_callable
def test_second_gradients(name, backend):
    pe = SCHEMES[name]().double()
    x = torch.randn(2, 5, width(pe), dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: call(pe, x, torch.tensor(ROWS)).sin(), x, fast_mode=True)


@every_scheme
def test_positions_may_advance_before_backward(name, backend):
    block, x, positions = Block(name), torch.randn(1, 5, DIM, requires_grad=True), torch.arange(5)
    inputs = [x, *trainable(block)]
    expected = torch.autograd.grad(block(x, positions.clone()).sin().sum(), inputs)
    out = block(x, positions)
    positions *= 3
    torch.testing.assert_close(torch.autograd.grad(out.sin().sum(), inputs), expected)


@every_callable
def test_function_transforms(name, device):
    pe = SCHEMES[name]().double()
    x, tangent = torch.randn(2, 2, 5, width(pe), dtype=torch.float64)
    run = lambda x: call(pe, x)  # noqa: E731
    slope = run(x + tangent) - run(x)  # every scheme is affine in x
    close(torch.func.jvp(run, (x,), (tangent,))[1], slope, 1e-12)
    with forward_ad.dual_level():
        close(forward_ad.unpack_dual(run(forward_ad.make_dual(x, tangent))).tangent, slope, 1e-12)
    close(torch.func.vmap(run)(x), run(x), 1e-12)
    close(torch.func.jacrev(run)(x[0]), torch.autograd.functional.jacobian(run, x[0], vectorize=True), 1e-12)
    positions, pinned = torch.tensor(ROWS), {"length": 96} if isinstance(pe, posenc.RotaryBase) else {}
    run_at = lambda x, positions: call(pe, x, positions, **pinned)  # noqa: E731
    close(torch.func.vmap(run_at)(x, positions), run_at(x, positions), 1e-12)


@every_scheme
def test_torch_func_through_attention_with_trainable_weights(name):
    block, x = Block(name), torch.randn(2, 12, DIM, requires_grad=True)
    out = block(x)
    close(torch.func.grad(lambda x: block(x).sin().sum())(x), torch.autograd.grad(out.sin().sum(), x)[0], 1e-5)
    close(torch.func.vmap(block)(x[:, None])[:, 0], out, 1e-5)


@every_scheme
def test_an_empty_batch_gives_every_weight_a_gradient(name):
    block, x = Block(name), torch.randn(0, 12, DIM, requires_grad=True)
    assert not any(gradient.any() for gradient in torch.autograd.grad(block(x).sum(), [x, *trainable(block)]))


@every_callable
def test_wrong_input_is_refused(name, backend):
    pe = SCHEMES[name]()
    d = width(pe)
    x = torch.zeros(2, 5, d)
    for wrong in () if name in ("index", "temperature") else (1, 2 * d):
        with pytest.raises(ValueError, match=rf"width {wrong} .*dim={d}"):
            call(pe, torch.zeros(2, 5, wrong))
    with pytest.raises(TypeError, match="token ids"):
        call(pe, x.long())
    with pytest.raises(TypeError, match="is a nested tensor; pad it"):
        pe(torch.nested.nested_tensor([x[0, :3], x[1, :2]], layout=torch.jagged), place(pe, 3))
    with pytest.raises(TypeError, match="must be a torch.Tensor"):
        pe(x, [0, 1, 2, 3, 4])
    for dtype in (torch.float16, torch.bfloat16, torch.bool):
        with pytest.raises(TypeError, match="positions has dtype"):
            pe(x, place(pe, 5, torch.arange(5)).to(dtype))
    for shape in ((1,), (4,), (3, 5), (5, 2), (2, 1), (1, 2, 5)):
        with pytest.raises(ValueError, match="positions has shape"):
            call(pe, x, torch.zeros(shape, dtype=torch.int64))
    with pytest.raises(TypeError, match="offset must be an integer, but got 0.5"):
        call(pe, x, offset=0.5)
    with pytest.raises(ValueError, match="offset must be at most"):
        call(pe, x, offset=2**70)
    with pytest.raises(ValueError, match="seq, dim"):
        pe(torch.zeros(d), place(pe, 1))
    if pe.axes:
        with pytest.raises(ValueError, match=r"2 axes.*\(5, 3\)"):
            pe(x, torch.zeros(5, 3, dtype=torch.int64))


@every_scheme
def test_only_learned_weights_are_state(name):
    pe = SCHEMES[name]()
    has_weights = name in (*WHOLE, "transformer-xl", "fourier")
    assert list(pe.state_dict()) == list(dict(pe.named_parameters()))
    assert bool(pe.state_dict()) == has_weights
    assert not list(pe.buffers())


@pytest.mark.parametrize("name", sorted(SCHEMES.keys() - {"composed"}))
def test_repr_rebuilds_the_module_and_options_are_fixed(name):
    block, x = Block(name), torch.randn(2, 12, DIM)
    expected, state = block(x), block.state_dict()
    source = f"{type(block.pe).__name__}({block.pe.extra_repr()})"
    source = repr(block.pe) if isinstance(block.pe, posenc.CappedRotary) else source
    block.pe = eval(source, vars(posenc.encodings) | vars(posenc.scaling))
    block.load_state_dict(state)
    assert torch.equal(block(x), expected)
    for option in block.pe.get_options():
        with pytest.raises(AttributeError, match=f"{option} is fixed"):
            setattr(block.pe, option, 3)


@every_scheme
def test_the_legacy_cast_leaves_formulas_exact(name, device):
    block, x = Block(name), torch.randn(2, 12, DIM)
    for weight in block.parameters():
        weight.data = weight.data.half().float()
    expected = block(x)
    assert torch.equal(block.type(torch.float16).float()(x), expected)


@every_scheme
def test_shapes_follow_on_the_meta_device(name):
    with torch.device("meta"):
        out = Block(name)(torch.empty(2, 12, DIM))
    assert (out.shape, out.is_meta) == ((2, 12, DIM), True)


@every_scheme
def test_training_a_module_whose_constants_were_made_in_inference_mode(name, backend):
    fresh, x = Block(name), torch.randn(2, 13, DIM, requires_grad=True)
    with torch.inference_mode():
        used = Block(name)
        used(x)
    used.load_state_dict(fresh.state_dict(), assign=True)
    assert torch.equal(*(torch.autograd.grad(block(x).square().sum(), x)[0] for block in (used, fresh)))


@every_callable
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_autocast_changes_nothing(name, dtype, backend, device):
    pe = SCHEMES[name]()
    x = torch.randn(2, 5, width(pe), dtype=dtype)
    expected = call(pe, x, torch.tensor(ROWS))
    with torch.autocast(device.type, torch.bfloat16):
        assert torch.equal(call(pe, x, torch.tensor(ROWS)), expected)


@every_scheme
def test_float32_needs_no_float64(name, device):
    made = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            out = function(*args, **kwargs or {})
            made.update(leaf.dtype for leaf in tree_leaves(out) if isinstance(leaf, torch.Tensor))
            return out

    block, x, positions = Block(name), torch.randn(2, 12, DIM), torch.arange(12)
    with Watch():
        block(x), block(x, positions if name in WHOLE else positions + 0.5)
    assert torch.float32 in made
    assert torch.float64 not in made


@every_scheme
def test_saving_a_whole_module(name, device):
    block, x, file = Block(name), torch.randn(2, 12, DIM), io.BytesIO()
    torch.save(block, file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), block(x))


@every_scheme
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(name, reentrant, backend):
    block, x = Block(name), torch.randn(2, 12, DIM, requires_grad=True)
    expected = torch.autograd.grad(block(x).square().sum(), [x, *trainable(block)])
    checkpoint(block, x, use_reentrant=reentrant).square().sum().backward()
    for tensor, gradient in zip([x, *trainable(block)], expected, strict=True):
        torch.testing.assert_close(tensor.grad, gradient)


@every_scheme
@pytest.mark.slow
def test_eight_threads_share_a_module(name):
    block = Block(name)
    inputs = [torch.randn(64, 10 + 5 * n, DIM) for n in range(16)]
    expected = [block(x) for x in inputs]
    with ThreadPoolExecutor(8) as pool:
        for out, alone in zip(pool.map(block, inputs * 3), expected * 3, strict=True):
            torch.testing.assert_close(out, alone)


@every_scheme
def test_attention_drops_weights_only_in_training(name):
    pe, q = SCHEMES[name]().eval(), torch.randn(1, HEADS, 12, HEAD_DIM)
    attend = partial(pe.attend, q, q, q, place(pe, 12))
    expected = attend()
    assert torch.equal(attend(dropout=0.5), expected)
    with pytest.raises(ValueError, match="dropout is a probability"):
        attend(dropout=2)
    pe.train()
    assert not torch.allclose(attend(dropout=0.5), expected)
