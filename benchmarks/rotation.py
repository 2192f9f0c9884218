"""Rotating q (1, 32, L, 128) and k (1, 8, L, 128). The peers' cosines and sines are ready."""

from collections.abc import Callable
from functools import partial

import onnxruntime
import torch
from onnx import TensorProto, helper
from rotary_embedding_torch import apply_rotary_emb
from torch import Tensor
from transformers import LlamaConfig, LlamaModel
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import posenc
from benchmarks.timing import Races, Work, print_races, print_table, race


def inputs(
    length: int, dtype: torch.dtype = torch.float32, transposed: bool = False, batch: int = 1
) -> tuple[Tensor, Tensor]:
    q, k = (torch.randn(batch, length, heads, 128, dtype=dtype).transpose(1, 2) for heads in (32, 8))
    return (q, k) if transposed else (q.contiguous(), k.contiguous())


def copy(q: Tensor, k: Tensor) -> Work:
    return lambda: (q.clone(), k.clone())


def tables(length: int) -> tuple[Tensor, Tensor]:
    return posenc.Rotary(128).cos_sin(torch.arange(length))


def transformers(q: Tensor, k: Tensor, function: Callable[..., object] = apply_rotary_pos_emb) -> Work:
    return partial(function, q, k, *(table.repeat(1, 2)[None].to(q.dtype) for table in tables(q.shape[2])))


def complex_multiply(q: Tensor, k: Tensor) -> Work:
    turn = torch.complex(*tables(q.shape[2]))
    return lambda: [
        torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turn).flatten(-2) for x in (q, k)
    ]


def rotary_embedding_torch(q: Tensor, k: Tensor) -> Work:
    cos, sin = tables(q.shape[2])
    angles = torch.atan2(sin, cos).repeat_interleave(2, -1)
    return lambda: [apply_rotary_emb(angles, x) for x in (q, k)]


def onnx_runtime(q: Tensor, k: Tensor) -> Work:
    cos, sin = tables(q.shape[2])
    feed = {"q": q.numpy(), "k": k.numpy(), "cos": cos[None].numpy(), "sin": sin[None].numpy()}
    graph = helper.make_graph(
        [helper.make_node("RotaryEmbedding", [name, "cos", "sin"], [name.upper()]) for name in "qk"],
        "rotate",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, value.shape) for name, value in feed.items()],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "QK"],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=11)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its threads slow the next contender
    return partial(onnxruntime.InferenceSession(model.SerializeToString(), options).run, None, feed)


def against_copy() -> Races:
    cases = [(length, layout, False) for length in (512, 1024, 2048) for layout in ("half", "interleaved")]
    cases.append((512, "half", True))
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for length, layout, transposed in cases:
            q, k = inputs(length, dtype, transposed)
            yield (
                f"{str(dtype)[6:]}, L = {length}, {layout}{', transposed' * transposed}",
                {"posenc": partial(posenc.Rotary(128, layout=layout).rotate, q, k), "copy": copy(q, k)},
            )
    q, k = inputs(512)
    coordinates = posenc.positions.multimodal([64, (16, 24), 64])
    yield (
        "float32, L = 512, three axes (Qwen2-VL)",
        {
            "posenc": partial(posenc.MultiAxisRotary.preset("qwen2_vl").rotate, q, k, coordinates),
            "copy": copy(q, k),
        },
    )


def against_peers() -> Races:
    compiled = torch.compile(apply_rotary_pos_emb, dynamic=False)
    for length in (1, 512):
        q, k = inputs(length)
        yield (
            f"L = {length}, half",
            {
                "posenc": partial(posenc.Rotary(128).rotate, q, k, offset=1000),
                "transformers": transformers(q, k),
                "the same, compiled": transformers(q, k, compiled),
                "ONNX Runtime": onnx_runtime(q, k),
            },
        )
        yield (
            f"L = {length}, interleaved",
            {
                "posenc": partial(posenc.Rotary(128, layout="interleaved").rotate, q, k, offset=1000),
                "complex multiply": complex_multiply(q, k),
                "rotary-embedding-torch": rotary_embedding_torch(q, k),
            },
        )
    q, k = (x.requires_grad_() for x in inputs(512))

    gradients = inputs(512)

    def both_ways(forward: Work) -> Work:
        return lambda: torch.autograd.grad(forward(), (q, k), gradients)

    yield (
        "L = 512, half, forward and backward",
        {
            "posenc": both_ways(partial(posenc.Rotary(128).rotate, q, k)),
            "transformers": both_ways(transformers(q, k)),
        },
    )


def against_transformers() -> Races:
    rope = posenc.Rotary(128)
    for dtype in (torch.float32, torch.bfloat16):
        name = str(dtype)[6:]
        for length in (1, 512, 600):
            q, k = inputs(length, dtype)
            ours = partial(rope.rotate, q, k, offset=1000)
            yield f"{name}, L = {length}", {"posenc": ours, "transformers": transformers(q, k), "copy": copy(q, k)}
        (q, k), interleaved = inputs(512, dtype), posenc.Rotary(128, layout="interleaved")
        ours = partial(interleaved.rotate, q, k)
        yield f"{name}, L = 512, interleaved", {"posenc": ours, "transformers": transformers(q, k), "copy": copy(q, k)}
        (q, k), positions = inputs(1, dtype, batch=16), torch.randint(4000, (16, 1))
        cos, sin = (table.repeat(1, 1, 2) for table in rope.cos_sin(positions, dtype=dtype))
        yield (
            f"{name}, L = 1, 16 rows at their own positions",
            {
                "posenc": partial(rope.rotate, q, k, positions),
                "transformers": partial(apply_rotary_pos_emb, q, k, cos, sin),
                "copy": copy(q, k),
            },
        )


def both_compiled() -> Races:
    for dtype in (torch.float32, torch.bfloat16):
        for length in ("fixed", "unbounded"):
            torch.compiler.reset()
            (q, k), rope = inputs(512, dtype), posenc.Rotary(128)
            theirs = transformers(q, k, torch.compile(apply_rotary_pos_emb, fullgraph=True))
            if length == "unbounded":
                for x in theirs.args:
                    torch._dynamo.maybe_mark_dynamic(x, x.ndim - 2)
            ours = partial(torch.compile(rope.rotate, fullgraph=True), q, k)
            yield f"{str(dtype)[6:]}, length {length}", {"posenc": ours, "transformers": theirs, "copy": copy(q, k)}


def print_share_of_a_model() -> None:
    """Four layers of SmolLM2-135M's shape, against transformers' rotation of their queries and keys."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    model, rows = LlamaModel(LlamaConfig(**sizes, num_hidden_layers=4)).eval(), []
    for length in (1, 512):
        q, k = (torch.randn(1, length, heads, 64).transpose(1, 2) for heads in (9, 3))
        rotation = partial(apply_rotary_pos_emb, q, k, *model.rotary_emb(q, torch.arange(length)[None]))
        times = race({"model": partial(model, torch.ones(1, length, dtype=torch.int64)), "rotation": rotation})
        rows.append([f"L = {length}", f"{4 * times['rotation'] / times['model']:.1%}"])
    print_table(["A small Llama in transformers", "share of its time in rotation"], rows)


def main() -> None:
    for backend in ("auto", "reference"):
        with posenc.use_backend(backend):
            print_races(f"Rotation, {backend}", against_transformers())
    print_races("Rotation at L = 512, both compiled", both_compiled())
    print_races("The C kernel", against_copy())
    print_races("The C kernel, float32", against_peers())
    print_share_of_a_model()
