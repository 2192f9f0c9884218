"""`python -m benchmarks.gpu` times the plain path, the Triton kernel and attention on a CUDA card."""

import importlib
import random
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import posenc
from benchmarks.peers import Tutorial
from benchmarks.timing import Races, Work, duration, print_races, print_table

DEVICE = "cuda"
LENGTH = 4096  # q and k then hold 168 MB and x 134 MB, against an H100's 50 MB of L2 cache
ATTENTION_LENGTH = 16384
HEAD_START = 2 * 10**7  # clock cycles, about 10 ms


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def queries_and_keys(batch: int, length: int, transposed: bool) -> tuple[Tensor, Tensor]:
    q, k = (normal(batch, length, heads, 128).transpose(1, 2) for heads in (32, 8))
    return (q, k) if transposed else (q.contiguous(), k.contiguous())


def copy(*xs: Tensor) -> Work:
    return lambda: [x.clone() for x in xs]


def plain(work: Work) -> Work:
    return posenc.use_backend("reference")(work)


def rotation_peers() -> dict[str, Callable[..., object]]:
    """Those that are installed. Each takes q, k, cos and sin."""
    peers = {}
    for name, module, function in (
        ("transformers", "transformers.models.llama.modeling_llama", "apply_rotary_pos_emb"),
        ("Liger-Kernel", "liger_kernel.transformers.rope", "liger_rotary_pos_emb"),
    ):
        try:
            peers[name] = getattr(importlib.import_module(module), function)
        except ImportError as error:
            print(f"{name} is left out: {error}")
    if "transformers" in peers:
        peers["transformers, compiled"] = torch.compile(peers["transformers"], dynamic=False)
    return peers


def rotations(peers: Mapping[str, Callable[..., object]], q: Tensor, k: Tensor) -> dict[str, Work]:
    """posenc computes its angles in the call. The peers' tables are ready, and Liger-Kernel may overwrite its input."""
    rope, positions = posenc.Rotary(128), torch.arange(q.shape[2], device=DEVICE)[None]
    cos, sin = (table.repeat(1, 1, 2) for table in rope.cos_sin(positions, dtype=q.dtype))
    ours = partial(rope.rotate, q, k, positions)
    theirs = {name: partial(peer, q.clone(), k.clone(), cos, sin) for name, peer in peers.items()}
    expected = plain(ours)()
    for work in ours, *theirs.values():  # the peers round their tables and their products to bfloat16
        torch.testing.assert_close(tuple(work()), expected, rtol=0.02, atol=0.06)
    return {"posenc": ours, "reference backend": plain(ours), **theirs}


def large_rotations(peers: Mapping[str, Callable[..., object]]) -> Races:
    for transposed in (False, True):
        q, k = queries_and_keys(4, LENGTH, transposed)
        yield f"half{', transposed' * transposed}", {"copy": copy(q, k), **rotations(peers, q, k)}
    for label, rope in {
        "interleaved": posenc.Rotary(128, layout="interleaved"),
        "a quarter of each head": posenc.Rotary(128, rotary_dim=32),
    }.items():
        yield f"{label}, transposed", {"copy": copy(q, k), "posenc": partial(rope.rotate, q, k)}

    def backward(forward: Work) -> Work:
        inputs = forward.args[:2]
        outputs, gradients = forward(), queries_and_keys(4, LENGTH, True)
        return partial(torch.autograd.grad, outputs, inputs, gradients, retain_graph=True)

    # A compiled backward pass frees its buffers, so it cannot be repeated.
    eager = {name: peer for name, peer in peers.items() if "compiled" not in name}
    forwards = rotations(eager, q.requires_grad_(), k.requires_grad_())
    backwards = {name: backward(forwards[name]) for name in ("posenc", *eager)}
    yield "half, transposed, backward", {"copy": copy(q.detach(), k.detach()), **backwards}


def adds() -> Races:
    pe = posenc.Sinusoidal(1024)
    for batch, length in ((32, LENGTH // 2), (1, LENGTH * 16)):
        x, table = normal(batch, length, 1024), pe.table(length, dtype=torch.bfloat16, device=DEVICE)
        ours = partial(pe, x)
        torch.testing.assert_close(ours(), plain(ours)())
        peers = {"reference backend": plain(ours), "a ready table": partial(torch.add, x, table)}
        yield str(tuple(x.shape)), {"copy": copy(x), "posenc": ours, **peers}


def plain_adds() -> Races:
    for dtype in (torch.float32, torch.bfloat16):
        pe, tutorial = posenc.Sinusoidal(512).to(DEVICE), Tutorial(512).to(DEVICE, dtype)
        for batch, length, offset in (
            (1, 1, 1000),
            (1, 512, 0),
            (1, 4096, 0),
            (8, 512, 0),
            (32, 128, 0),
            (64, 2048, 0),
        ):
            x = normal(batch, length, 512).to(dtype)
            ours, theirs = partial(pe, x, offset=offset), partial(tutorial, x, offset=offset)
            yield f"{str(dtype)[6:]}, {(batch, length)}", {"copy": copy(x), "posenc": ours, "tutorial": theirs}


def plain_rotations(peers: Mapping[str, Callable[..., object]]) -> Races:
    rope = posenc.Rotary(128).to(DEVICE)
    for dtype in (torch.float32, torch.bfloat16):
        for batch, length in ((1, 1), (64, 1), (1, 512), (4, LENGTH)):
            q, k = (x.to(dtype) for x in queries_and_keys(batch, length, True))
            positions = torch.arange(length, device=DEVICE).repeat(batch, 1)
            contenders = {"copy": copy(q, k), "posenc": partial(rope.rotate, q, k)}
            if "transformers" in peers:
                cos, sin = (table.repeat(1, 1, 2) for table in rope.cos_sin(positions, dtype=dtype))
                contenders["transformers"] = partial(peers["transformers"], q, k, cos, sin)
            label = f"{str(dtype)[6:]}, {(batch, length)}"
            yield label, contenders
            yield f"{label}, tensor positions", {**contenders, "posenc": partial(rope.rotate, q, k, positions)}


def launches_only(races: Races) -> Races:
    """The small cases, where the host sets the pace."""
    return ((label, contenders) for label, contenders in races if ", 1)" in label)


def captured(work: Work) -> Work:
    work()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return lambda inputs=work: graph.replay()  # the graph holds only the addresses of its inputs


def device_seconds(contenders: Mapping[str, Work], rounds: int = 11, calls: int = 10) -> dict[str, float]:
    """Median seconds per call between two CUDA events. The card first idles, so that it never waits for Python."""
    for work in contenders.values():
        work(), work()
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    shuffler = random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(list(contenders), len(contenders)):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            torch.cuda._sleep(HEAD_START)
            start.record()
            for _ in range(calls):
                contenders[name]()
            end.record()
            end.synchronize()
            samples[name].append(start.elapsed_time(end) / 1000 / calls)
    return {name: statistics.median(values) for name, values in samples.items()}


def print_device_races(title: str, races: Iterable[tuple[str, Mapping[str, Work]]]) -> None:
    """As `print_races`, with the copy's time over posenc's as the share of its bandwidth."""
    results = [(label, device_seconds(contenders)) for label, contenders in races]
    peers = list(dict.fromkeys(name for _, times in results for name in times if name not in ("posenc", "copy")))
    rows = [
        [
            label,
            duration(t["posenc"]),
            f"{t['copy'] / t['posenc']:.0%}" if "copy" in t else "",
            *(f"{t['posenc'] / t[peer]:.2f}" if peer in t else "" for peer in peers),
        ]
        for label, t in results
    ]
    print_table([title, "posenc", "of copy bandwidth", *(f"÷ {peer}" for peer in peers)], rows)


def attentions() -> Iterator[tuple[str, Work]]:
    length, window = ATTENTION_LENGTH, ATTENTION_LENGTH // 8
    q, k, v = (normal(1, 8, length, 64) for _ in "qkv")
    flex, flash = torch.compile(flex_attention, dynamic=False), sdpa_kernel(SDPBackend.FLASH_ATTENTION)

    def tiles(mask_mod: Callable[..., Tensor]) -> BlockMask:
        return create_block_mask(mask_mod, None, None, length, length, device=DEVICE)

    yield "no bias, flash SDPA", partial(flash(scaled_dot_product_attention), q, k, v, is_causal=True)
    alibi, t5, causal = posenc.ALiBi(8).to(DEVICE), posenc.T5Bias(8).to(DEVICE), tiles(lambda b, h, i, j: i >= j)
    slopes = alibi.slopes
    yield "ALiBi, attend", partial(alibi.attend, q, k, v, causal=True)
    yield "ALiBi, FlexAttention by hand", partial(flex, q, k, v, lambda s, b, h, i, j: s + slopes[h] * (j - i), causal)
    yield "T5, attend", partial(t5.attend, q, k, v, causal=True)
    yield "T5, FlexAttention by hand", partial(flex, q, k, v, t5.score_mod(length, length), causal)

    rerope = posenc.ReRoPE(posenc.Rotary(64), window=window).to(DEVICE)
    near, far = tiles(lambda b, h, i, j: (i >= j) & (i - j < window)), tiles(lambda b, h, i, j: i - j >= window)
    index = torch.arange(length, device=DEVICE)

    def rerope_by_hand() -> Tensor:
        one, first = flex(q, k, v, block_mask=near, return_aux=AuxRequest(lse=True))
        far_q, far_k = rerope.rotary(q, window - index), rerope.rotary(k, -index)
        other, second = flex(far_q, far_k, v, block_mask=far, return_aux=AuxRequest(lse=True))
        return one.lerp(other, (second.lse - first.lse).sigmoid()[..., None].to(one.dtype))

    torch.testing.assert_close(rerope.attend(q, k, v, causal=True), rerope_by_hand(), rtol=0.02, atol=0.03)
    yield "ReRoPE, attend", partial(rerope.attend, q, k, v, causal=True)
    yield "ReRoPE, FlexAttention by hand", rerope_by_hand


@torch.no_grad()
def print_attention() -> None:
    rows = []
    for label, work in attentions():
        seconds = device_seconds({label: work}, rounds=5, calls=1)[label]
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        rows.append([label, duration(seconds), f"{(torch.cuda.max_memory_allocated() - before) / 1e6:.0f} MB"])
    print_table([f"Causal attention, (1, 8, {ATTENTION_LENGTH}, 64)", "time", "memory beyond the inputs"], rows)


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("benchmarks.gpu needs a CUDA device, and torch sees none; `python -m benchmarks` times the CPU")
    posenc.set_backend("triton")
    card, x = torch.cuda.get_device_properties(DEVICE), normal(32, LENGTH // 2, 1024)
    bandwidth = 2 * x.nbytes / device_seconds({"copy": copy(x)})["copy"]
    print(f"{card.name}; torch {torch.__version__}; {posenc.backends()[-1].detail}")
    print(f"A copy of {x.nbytes / 1e6:.0f} MB reads and writes {bandwidth / 1e9:.0f} GB/s.")
    print(f"The L2 cache holds {card.L2_cache_size / 1e6:.0f} MB.")
    peers = rotation_peers()
    print()
    with posenc.use_backend("reference"):
        print_device_races("Plain path, sinusoid at width 512", plain_adds())
        print_device_races("Plain path, rotation (batch, seq)", plain_rotations(peers))
        print_races("Plain path, sinusoid, time on the host", launches_only(plain_adds()))
        print_races("Plain path, rotation, time on the host", launches_only(plain_rotations(peers)))
    print_device_races(
        f"Triton, rotation of q (4, 32, {LENGTH}, 128) and k (4, 8, {LENGTH}, 128)", large_rotations(peers)
    )
    print_device_races("Triton, fused add", adds())
    steps = [(f"batch {batch}", rotations(peers, *queries_and_keys(batch, 1, True))) for batch in (1, 64)]
    print_races("Triton, one decode step, time on the host", steps)
    graphs = ((label, {name: captured(work) for name, work in step.items()}) for label, step in steps)
    print_device_races("Triton, one decode step, replayed from a CUDA graph", graphs)
    print_attention()


if __name__ == "__main__":
    main()
