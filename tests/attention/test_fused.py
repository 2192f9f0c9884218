"""The route through FlexAttention, made to run where there is no GPU."""

import math
import types

import pytest
import torch
from torch.nn.attention import flex_attention as torch_flex
from torch.utils.checkpoint import checkpoint

import posenc
from posenc._ops import torch_compat
from posenc._ops.attention import fused
from posenc._ops.attention.call import Call
from posenc._ops.attention.kernels import flex
from tests.attention.dense import Learned, build, check, dense
from tests.attention.test_every_scheme import CAPPED, check_random_cases
from tests.oracle import close

pytestmark = [
    pytest.mark.skipif(not torch_compat.HAS_FLEX_AUX, reason="the route needs torch 2.9"),
    pytest.mark.filterwarnings("error:posenc attends in slower blocks"),
]


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(fused, "serves", lambda call: not call.dropout)
    monkeypatch.setattr(fused, "_verdicts", {})
    monkeypatch.setattr(Call, "is_readable", False)


def listed(counts, indices):
    is_counted = torch.arange(indices.shape[3]) < counts[..., None]
    return torch.zeros_like(is_counted).scatter(3, indices.long(), is_counted)


def by_the_tiles(q, k, v, score_mod, tiles, *, scale, enable_gqa, return_aux):
    """What the kernel does. FlexAttention without the compiler would ignore the lists of tiles."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * scale
    index = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    scores = score_mod(scores, *index)
    if tiles is not None:
        masked = listed(tiles.kv_num_blocks, tiles.kv_indices)
        seen = listed(tiles.full_kv_num_blocks, tiles.full_kv_indices)
        assert torch.equal(masked.mT, listed(tiles.q_num_blocks, tiles.q_indices))
        assert torch.equal(seen.mT, listed(tiles.full_q_num_blocks, tiles.full_q_indices))
        assert not (masked & seen).any()
        for x in (tiles.kv_indices, tiles.full_kv_indices, tiles.q_indices, tiles.full_q_indices):
            assert x.stride(1) == x.shape[2] * x.shape[3]  # by which the kernel finds a row
        tile = index[0], 0, index[2] // flex.TILE, index[3] // flex.TILE
        scores = scores.masked_fill(~(seen[tile] | (masked[tile] & tiles.mask_mod(*index))), -math.inf)
    has_no_key = (scores == -math.inf).all(3, keepdim=True)
    scores = scores.masked_fill(has_no_key, 0)
    lse = scores.logsumexp(3).masked_fill(has_no_key[..., 0], -math.inf) if return_aux.lse else None
    return (scores.softmax(3) @ v).masked_fill(has_no_key, 0), types.SimpleNamespace(lse=lse)


@pytest.fixture
def launches(as_on_a_gpu, small_blocks, monkeypatch):
    """The arguments of each call of the kernel, which is `by_the_tiles`."""
    found = []
    monkeypatch.setattr(flex, "TILE", 4)
    monkeypatch.setattr(flex, "attend", lambda arguments: found.append(arguments) or flex._attend(arguments))
    monkeypatch.setattr(torch_flex, "flex_attention", by_the_tiles)
    return found


def random_qkv(queries=30, keys=30, width=4, dtype=torch.float64):
    sizes = (4, queries), (2, keys), (2, keys)
    return [torch.randn(2, heads, length, width, dtype=dtype) for heads, length in sizes]


@pytest.mark.parametrize(
    "names",
    [["none"], ["alibi"], ["t5"], ["user's bias"], ["steep", "t5"], *([name] for name in CAPPED), ["leaky", "t5"]],
    ids="+".join,
)
def test_random_cases_against_the_definition(names, launches):
    check_random_cases(names, 40)
    assert len(launches) > 3


@pytest.mark.parametrize("name", ["alibi", "t5"])
def test_every_rule_at_once_needs_no_block(name, launches, plans):
    pe, (q, k, v), positions = build(name, 4), random_qkv(21), torch.randint(300, (2, 30))
    options = {"documents": torch.arange(60).view(2, 30) // 13, "mask": torch.rand(2, 30) < 0.8, "window": 150}
    check(pe, q, k, v, positions, causal=True, **options)
    plans.clear(), launches.clear()  # of the trials
    check(pe, q, k, v, positions, causal=True, **options)
    assert [len(arguments.rules) for arguments in launches] == [4, 4, 4]
    assert not plans


def test_what_the_kernel_cannot_take_runs_in_blocks(launches):
    pe, (q, k, v) = posenc.ALiBi(4), random_qkv()
    check(pe, q, k, v, torch.arange(30.0).double() / 3)
    check(pe, q, k, v, mask=torch.rand(1, 1, 30, 30) < 0.9)
    check(Learned(4), q, k, v, torch.randperm(30))
    check(pe, q, k[:, :, :4], v[:, :, :4], q_positions=torch.arange(30), window=9)
    check(pe, q[:, :, :4], k, v)
    pe.attend(q, k, v, dropout=0.5)
    assert not launches


@pytest.mark.parametrize("base", [posenc.ALiBi, posenc.T5Bias])
@pytest.mark.parametrize("positions", [None, torch.arange(30) * 50])
def test_a_subclass_with_its_own_formula_keeps_it(base, positions, launches):
    class Wavy(base):
        formula_key = "wavy"

        def at(self, distances, dtype):
            return super().at(distances, dtype) + distances.to(dtype).sin()

    check(Wavy(4).double(), *random_qkv(), positions)


def test_second_derivatives_and_checkpointing(launches):
    pe, (q, k, v) = build("t5", 4), random_qkv()
    q.requires_grad_()

    def second(attend):
        (first,) = torch.autograd.grad(attend(q, k, v, causal=True).sin().sum(), q, create_graph=True)
        return torch.autograd.grad(first.square().sum(), q)[0]

    close(second(pe.attend), second(lambda *qkv, **options: dense(pe, *qkv, **options)), 1e-10)
    check(pe, q, k, v, attend=lambda *qkv: checkpoint(pe.attend, *qkv, use_reentrant=False))


def test_a_trial_draws_none_of_the_users_random_numbers(launches):
    qkv, before = random_qkv(), torch.get_rng_state()
    posenc.ALiBi(4).attend(*qkv)
    assert len(launches) == 2
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.slow
@pytest.mark.parametrize("positions", [None, torch.randperm(30)])
def test_inside_a_compiled_graph(positions, launches):
    torch.compiler.reset()
    pe, qkv = build("t5", 4), random_qkv()
    attend = torch.compile(pe.attend, fullgraph=True, backend="aot_eager")
    for _ in range(2):  # torch watches the first run of a graph with a dispatch mode
        check(pe, *qkv, positions, attend=attend, causal=True)
    assert list(fused._verdicts.values()) == [True, True]


def without_a_compiler(*_, **__):
    raise RuntimeError("no C compiler")


def with_a_wrong_result(q, k, v, *rest, **options):
    return by_the_tiles(q, k, v.roll(1, 2), *rest, **options)


def with_a_wrong_gradient(q, k, v, *rest, **options):
    return by_the_tiles(q, 2 * k - k.detach(), v, *rest, **options)


def without_a_gradient_for_the_bias(q, k, v, score_mod, *rest, **options):
    def detached(scores, *index):
        bias = score_mod(torch.zeros_like(scores), *index).detach()
        return scores * q.shape[3] ** -0.5 + bias

    return by_the_tiles(q, k, v, detached, *rest, **options)


@pytest.mark.parametrize(
    "kernel", [without_a_compiler, with_a_wrong_result, with_a_wrong_gradient, without_a_gradient_for_the_bias]
)
def test_a_kernel_that_fails_is_reported_and_not_used_again(kernel, launches, monkeypatch):
    monkeypatch.setattr(torch_flex, "flex_attention", kernel)
    pe, qkv = build("t5", 4), random_qkv()
    with pytest.warns(UserWarning, match="no C compiler" if kernel is without_a_compiler else "differs"):
        check(pe, *qkv, causal=True)
    check(pe, *qkv, causal=True)  # where a warning would be an error


@pytest.mark.parametrize(
    "options",
    [
        {"q_positions": torch.arange(20), "causal": True},
        {"mask": torch.arange(60)[None] < 20},
        {"documents": torch.arange(60)[None] // 20, "q_documents": torch.zeros(1, 20, dtype=torch.int64)},
    ],
)
def test_a_trial_sees_a_wrong_kernel_though_the_last_keys_are_hidden(options, launches, monkeypatch):
    monkeypatch.setattr(fused, "TRIAL_KEYS", 30)
    monkeypatch.setattr(torch_flex, "flex_attention", with_a_wrong_result)
    with pytest.warns(UserWarning, match="differs"):
        check(posenc.ALiBi(4), *random_qkv(20, 60), **options)


def test_a_deterministic_run_takes_a_tables_gradient_from_the_blocks(launches, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    check(build("t5", 4), *random_qkv())
    assert launches
    assert not any(arguments.q.requires_grad for arguments in launches)


class Writes(torch_compat.DispatchMode):
    """Counts the operators that write memory, and their bytes."""

    count = size = 0

    def __torch_dispatch__(self, operator, kinds, args=(), kwargs=None):
        out = operator(*args, **(kwargs or {}))
        if not operator.is_view:
            self.count += 1
            self.size += sum(x.nbytes for x in torch_compat.tree_leaves(out) if isinstance(x, torch.Tensor))
        return out


@pytest.mark.parametrize(
    "pe", [posenc.ALiBi(32), posenc.T5Bias(32), posenc.ReRoPE(posenc.Rotary(128), window=1024)], ids=repr
)
def test_bytes_grow_linearly_and_launches_not_at_all(pe, as_on_a_gpu, monkeypatch):
    def kernel(q, *_, **__):
        return torch.empty_like(q), types.SimpleNamespace(lse=q.new_empty(q.shape[:3], dtype=torch.float32))

    monkeypatch.setattr(torch_flex, "flex_attention", kernel)
    monkeypatch.setattr(flex, "attend", flex._attend)
    monkeypatch.setattr(fused, "_passes_trial", lambda *_: True)
    monkeypatch.setattr(fused, "tracer", lambda *_: None)  # so that it can be watched
    monkeypatch.setattr(fused, "capturing", lambda _: False)
    counted = []
    for length in (2**14, 2**14, 2**15, 2**16):  # the first makes constants
        q, k = (torch.empty(1, heads, length, 128, dtype=torch.bfloat16, device="meta") for heads in (32, 8))
        with torch.no_grad(), Writes() as writes:
            pe.to("meta").attend(q, k, k, causal=True)
        counted.append((writes.count, writes.size / q.nbytes))
    counts, sizes = zip(*counted[1:], strict=True)
    assert len(set(counts)) == 1
    assert counts[0] < (250 if isinstance(pe, posenc.ReRoPE) else 100)  # before the compiler fuses any
    assert max(sizes) < 1.1 * min(sizes)
    assert max(sizes) < (25 if isinstance(pe, posenc.ReRoPE) else 1.2)


@pytest.fixture
def graphs(as_on_a_gpu, monkeypatch):
    """Those compiled around the real FlexAttention, which then runs unfused and has gradients on the CPU."""
    found, compile = [], torch.compile

    def backend(graph, inputs):
        found.append(graph)
        return graph.forward

    def counting(function, **options):
        return compile(function, **{"backend": backend} | options)

    torch.compiler.reset()
    flex._compiled.cache_clear()
    monkeypatch.setattr(torch, "compile", counting)
    monkeypatch.setattr(torch_flex, "_validate_device", lambda *_: None)
    yield found
    flex._compiled.cache_clear()


@pytest.mark.slow
def test_no_length_window_or_scale_compiles_again(graphs, monkeypatch):
    monkeypatch.setattr(fused.plan, "is_small", lambda call: False)
    pe = build("t5", 4)
    for queries, keys, window, scale in [(384, 384, 90, 0.3), (300, 515, 200, 0.2), (257, 1024, 999, 1.0)]:
        check(pe, *random_qkv(queries, keys), causal=True, window=window, scale=scale)
        assert len(graphs) == 2  # one for each pass


@pytest.mark.slow
def test_capped_attention_through_the_real_operator(graphs, monkeypatch):
    pe, qkv = posenc.ReRoPE(posenc.Rotary(4), window=40), [x.requires_grad_() for x in random_qkv(400, 400)]

    def run():
        out = pe.attend(*qkv, causal=True)
        return out, *torch.autograd.grad(out.sin().sum(), qkv)

    found = run()
    assert list(fused._verdicts.values()) == [True, True]
    monkeypatch.setattr(fused, "serves", lambda call: False)
    for ours, theirs in zip(found, run(), strict=True):
        close(ours, theirs, 1e-6)  # FlexAttention's log-sum-exps are float32


@pytest.mark.slow
def test_with_the_compiler_off_no_scores_are_written_out(graphs, plans):
    with torch.compiler.set_stance("force_eager"):
        check(posenc.ALiBi(4), *random_qkv(300, 300), causal=True)
    assert plans
    assert not graphs
    assert not fused._verdicts
