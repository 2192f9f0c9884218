"""torch.compile, torch.export and ONNX Runtime, with a length that varies."""

import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from posenc.testing import PROMISES, check_encoding
from tests.oracle import close
from tests.schemes import DIM, LIMIT, MODEL, SAMPLE, SCHEMES, Block, trainable

every_scheme = pytest.mark.parametrize("name", SCHEMES)
REST = [name for name in SCHEMES if name not in SAMPLE]
OTHERS = [pytest.param(REST[first : first + 4], marks=pytest.mark.sweep) for first in range(0, len(REST), 4)]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Several(torch.nn.Module):
    """Schemes in one graph, with and without positions."""

    def __init__(self, names):
        super().__init__()
        self.blocks = torch.nn.ModuleList(Block(name) for name in names)

    def forward(self, x, positions, mask):
        return [out for block in self.blocks for out in (block(x), block(x, positions, mask))]


def inputs(length):
    return torch.randn(2, length, DIM), torch.randint(LIMIT, (2, length)), torch.rand(2, length) < 0.7


def agree(outs, expected):
    for out, value in zip(outs, expected, strict=True):
        torch.testing.assert_close(torch.as_tensor(out), value, rtol=1e-5, atol=1e-5)


@every_scheme
@pytest.mark.slow
@pytest.mark.sampled
def test_the_promise_to_compile(name):
    check_encoding(lambda model: SCHEMES[name](), model=MODEL, skip=set(PROMISES) - {"compile"})


@pytest.mark.parametrize("name", ["sinusoidal", "learned", "index", "rotary", "rotary-dynamic"])
def test_offsets_do_not_recompile(name):
    pe, counter = SCHEMES[name](), CompileCounter()
    compiled, x = torch.compile(pe, fullgraph=True, backend=counter), torch.randn(2, 1, getattr(pe, "head_dim", DIM))
    for offset in range(2, 20):
        options = {"offset": offset} | ({"length": offset + 1} if name == "rotary-dynamic" else {})
        close(compiled(x, **options), pe(x, **options), 2e-6)
    assert counter.frame_count <= 2


def with_gradients(run, block, x, positions):
    x = x.to(block.pe.buffer_dtype)
    out = run(x, positions)
    return out.detach(), *torch.autograd.grad(out.sin().sum(), [x, *trainable(block)])


@pytest.mark.graphs
@every_scheme
def test_inductor(name):
    block = Block(name)
    compiled, wide = torch.compile(block, fullgraph=True, dynamic=True), copy.deepcopy(block).double()
    for length in (9, 50):
        x, positions, _ = inputs(length)
        is_bounded = name in ("learned", "learned-grid", "index", "fourier")
        given = (x.requires_grad_(), positions + (0 if is_bounded else 2**31 - LIMIT))
        ours, eager, exact = (with_gradients(*run, *given) for run in ((compiled, block), (block, block), (wide, wide)))
        for found, usual, wanted in zip(ours, eager, exact, strict=True):
            rounding = (usual - wanted).abs().max()  # what float32 costs without the compiler
            close(found, wanted, 2 * rounding + 1e-5 * (1 + wanted.abs()))


# Each export takes seconds to start, and one large graph takes longer than its pieces.
@pytest.mark.graphs
@pytest.mark.parametrize("names", [SAMPLE[:3], SAMPLE[3:], *OTHERS], ids="+".join)
def test_export_and_onnx_runtime(names, tmp_path):
    import onnxruntime

    torch.manual_seed(0)
    model, length = Several(names).eval(), torch.export.Dim("length", min=2, max=LIMIT - 1)
    model(*inputs(8))
    program = torch.export.export(model, inputs(8), dynamic_shapes=[{1: length}] * 3)
    given = inputs(50)
    expected = [out.detach() for out in model(*given)]
    agree(program.module()(*given), expected)
    assert all("posenc" not in str(node.target) for node in program.graph.nodes)
    torch.onnx.export(program, (), tmp_path / "model.onnx", dynamo=True, verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    agree(
        session.run(None, {spec.name: x.numpy() for spec, x in zip(session.get_inputs(), given, strict=True)}), expected
    )


def test_onnx_runtime_is_exact_far_out(tmp_path):
    import onnxruntime

    pe, x, at = SCHEMES["sinusoidal"]().eval(), torch.zeros(4, DIM), torch.tensor([1, 10**6, -(10**9), 2**31])
    torch.onnx.export(pe, (x, at), tmp_path / "model.onnx", dynamo=True, verbose=False)
    (out,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x.numpy(), "positions": at.numpy()})
    close(torch.from_numpy(out), pe.encode(at, dtype=torch.float64), 5e-7)
