import copy
import io
import math

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint

import posenc
from posenc import attach, detach
from tests.oracle import close

pytestmark = pytest.mark.filterwarnings(
    "ignore:enable_nested_tensor", "ignore:.*nested tensors", "ignore:Support for mis"
)

DIM, HEADS, LENGTH = 16, 2, 6
SCHEMES = {
    "none": posenc.Encoding,
    "rotary": lambda: posenc.Rotary(DIM // HEADS),
    "alibi": lambda: posenc.ALiBi(HEADS),
    "t5": lambda: posenc.T5Bias(HEADS).apply(lambda module: nn.init.normal_(module.weight)),
    "composed": lambda: posenc.Compose(posenc.Rotary(DIM // HEADS), posenc.ALiBi(HEADS)),
    "own attend": lambda: Sharp(),
}
PADDING = torch.arange(LENGTH) >= torch.tensor([[6], [4], [5]])
FUTURE = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
MASKS = {
    "none": {},
    "padding": {"key_padding_mask": PADDING},
    "boolean": {"attn_mask": FUTURE, "key_padding_mask": PADDING},
    "causal hint": {"attn_mask": FUTURE, "is_causal": True},
    "floats": {
        "attn_mask": torch.linspace(-3, 9, 3 * HEADS * 36).sin().view(-1, 6, 6),
        "key_padding_mask": PADDING * -2.0,
    },
}


class Sharp(posenc.Encoding):
    def attend(self, q, k, v, positions=None, **options):
        return super().attend(2 * q, k, v, positions, **options)


def encoder(batch_first=True):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(DIM, HEADS, 16, 0.0, batch_first=batch_first), 2)


def by_hand(layer, pe, x, attn_mask=None, key_padding_mask=None, is_causal=False):
    q, k, v = nn.functional.linear(x, layer.in_proj_weight, layer.in_proj_bias).view(3, LENGTH, 3, HEADS, -1).unbind(2)
    q, k = pe.rotate(q.transpose(1, 2), k.transpose(1, 2))
    scores = q @ k.mT / math.sqrt(DIM // HEADS) * (2 if isinstance(pe, Sharp) else 1)
    scores = scores + sum(part.bias(LENGTH, LENGTH) for part in pe.modules() if isinstance(part, posenc.RelativeBias))
    if attn_mask is not None:
        scores = scores.masked_fill(attn_mask, -math.inf) if attn_mask.ndim == 2 else scores + attn_mask.view_as(scores)
    if key_padding_mask is not None:
        mask = key_padding_mask[:, None, None]
        scores = scores + mask if mask.is_floating_point() else scores.masked_fill(mask, -math.inf)
    weights = scores.softmax(-1)
    return layer.out_proj((weights @ v.transpose(1, 2)).transpose(1, 2).flatten(2)), weights


@pytest.mark.parametrize("masks", MASKS)
@pytest.mark.parametrize("name", SCHEMES)
def test_attention_equals_the_formula(name, masks):
    pe, x, masks = SCHEMES[name](), torch.randn(3, LENGTH, DIM), MASKS[masks]
    for batch_first in (True, False):
        layer = nn.MultiheadAttention(DIM, HEADS, batch_first=batch_first)
        nn.init.normal_(layer.in_proj_bias)
        arrange = (lambda x: x) if batch_first else (lambda x: x.transpose(0, 1))
        expected, weights = by_hand(layer, pe, x, **masks)
        if name == "none":
            close(arrange(layer(*[arrange(x)] * 3, **masks)[0]), expected, 2e-6)
        attach(layer, pe)
        out, nothing = layer(*[arrange(x)] * 3, need_weights=False, **masks)
        close(arrange(out), expected, 2e-6)
        assert nothing is None
        parameters = list(layer.parameters())
        gradients = (torch.autograd.grad(result.sin().sum(), parameters) for result in (out, expected))
        torch.testing.assert_close(*gradients)
        out, averaged = layer(arrange(x), arrange(x) + 0, arrange(x) + 0, **masks)  # equal, and not one object
        close(arrange(out), expected, 2e-6)
        close(averaged, weights.mean(1), 1e-6)
        close(layer(*[arrange(x)] * 3, average_attn_weights=False, **masks)[1], weights, 1e-6)


def test_unbatched_input_dropout_and_a_row_of_padding():
    layer, x = attach(nn.MultiheadAttention(DIM, HEADS, 0.5, bias=False), posenc.ALiBi(HEADS)), torch.randn(LENGTH, DIM)
    assert 20 < (layer(x, x, x, average_attn_weights=False)[1] == 0).sum() < 52
    assert not torch.equal(*(layer(x, x, x, need_weights=False)[0] for _ in range(2)))
    alone, batched = layer.eval()(x, x, x, PADDING[1]), layer(*[x[:, None]] * 3, PADDING[1:2])
    close(alone[0], batched[0][:, 0])
    close(alone[1], batched[1][0])
    for need_weights in (True, False):
        assert not layer(x, x, x, torch.ones(LENGTH, dtype=torch.bool), need_weights)[0].any()


@pytest.mark.parametrize("name", ["none", "rotary", "alibi"])
@pytest.mark.parametrize(
    "masks", [{}, {"src_key_padding_mask": PADDING}, {"mask": posenc.ALiBi(HEADS).bias(6, 6).repeat(3, 1, 1)}]
)
def test_the_fast_path_does_not_bypass_the_scheme(name, masks):
    model, x = attach(encoder(), SCHEMES[name]()).eval(), torch.randn(3, LENGTH, DIM)
    expected = model(x, **masks)
    with torch.no_grad():
        close(model(x, **masks), expected, 2e-6)


@pytest.mark.parametrize("batch_first", [True, False])
def test_embed_runs_on_entry_to_each_stack(batch_first):
    model, pe = (
        nn.Transformer(DIM, HEADS, 1, 1, 16, 0.0, batch_first=batch_first),
        posenc.Learned(9, DIM, init="sinusoidal"),
    )
    source, target = torch.randn(2, 5, 5, DIM)
    table = pe.table(5) if batch_first else pe.table(5)[:, None]
    expected, keys = model(source + table, target + table), list(model.state_dict())
    memory, unbatched = model.encoder(source + table), model.encoder(source[0] + pe.table(5))
    attach(model, pe)
    close(model(source, target), expected, 2e-6)
    close(model.decoder.forward(memory=memory, tgt=target), expected, 2e-6)
    close(model.encoder(src=source[0]), unbatched, 2e-6)
    assert list(model.state_dict()) == [*keys, "position_encoding.weight"]


def test_a_learned_grid_is_added_to_flat_patches():
    model, pe, x = encoder(), posenc.LearnedGrid((2, 3), DIM, prefix_tokens=1), torch.randn(2, 7, DIM)
    expected = model(pe(x))
    close(attach(model, pe)(x), expected, 2e-6)


def test_cross_attention_is_untouched():
    layer, bare = nn.TransformerDecoderLayer(DIM, HEADS, 16, 0.0), nn.MultiheadAttention(DIM, HEADS)
    x, memory = torch.randn(2, LENGTH, 3, DIM)

    def results():
        return [layer.multihead_attn(x, x, x), bare(x, x, x), bare(x, memory, memory), bare(x, memory[:4], memory[:4])]

    expected, own = results(), layer.self_attn(x, x, x)[0]
    attach(nn.ModuleList([layer, bare]), posenc.Rotary(DIM // HEADS), cross_attention=["1"])
    torch.testing.assert_close(results(), expected, rtol=0, atol=0)
    assert not torch.allclose(layer.self_attn(x, x, x)[0], own)


QUERIES = {"normed": lambda x: nn.functional.layer_norm(x, (DIM,)), "last": lambda x: x[:, -2:]}


@pytest.mark.parametrize("queries", QUERIES)
def test_a_bare_module_with_other_queries_than_keys_must_be_told_its_role(queries):
    model = attach(nn.ModuleDict({"mix": nn.MultiheadAttention(DIM, HEADS, batch_first=True)}), SCHEMES["rotary"]())
    x = torch.randn(3, LENGTH, DIM)
    with pytest.raises(ValueError, match=r"cross_attention=\['mix'\].*cross_attention=\(\)"):
        model["mix"](QUERIES[queries](x), x, x)
    torch.compiler.reset()
    with pytest.raises((ValueError, RuntimeError), match="cross_attention="):
        torch.compile(model["mix"], backend="eager")(QUERIES[queries](x), x, x)
    close(torch.compile(model["mix"], backend="eager", fullgraph=True)(x + 0, x, x)[0], model["mix"](x, x, x)[0], 2e-6)


@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("in_a_layer", [False, True])
def test_self_attention_acts_whatever_its_queries_are(name, need_weights, in_a_layer):
    model = encoder().layers[0] if in_a_layer else nn.MultiheadAttention(DIM, HEADS, batch_first=True)
    attach(model, pe := SCHEMES[name](), **({} if in_a_layer else {"cross_attention": ()}))
    layer, x = getattr(model, "self_attn", model), torch.randn(3, LENGTH, DIM)
    expected = by_hand(layer, pe, x, FUTURE, PADDING)[0]
    close(layer(x[:, -2:], x, x, PADDING, need_weights, FUTURE[-2:])[0], expected[:, -2:], 2e-6)
    with torch.no_grad():
        layer.in_proj_weight[:DIM] /= 2
    close(layer(2 * x, x, x, PADDING, need_weights, FUTURE)[0], expected, 2e-6)
    with pytest.raises(ValueError, match="6 queries but only 2 keys.*cross_attention="):
        layer(x, x[:, :2], x[:, :2])


@pytest.mark.parametrize(("paths", "message"), [(["layers.0"], "are \\['layers.0.self_attn'"), ("a", "pass \\['a'")])
def test_a_wrong_path_is_refused(paths, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attach(encoder(), posenc.ALiBi(HEADS), cross_attention=paths)


def loop(layers, x):
    for layer in layers:
        x = layer(x)
    return x


def test_layers_that_run_without_their_stack_are_refused_unless_embed_is_called_by_hand():
    model, pe, x = encoder(), posenc.Sinusoidal(DIM), torch.randn(3, LENGTH, DIM)
    expected = model(pe(x))
    close(attach(model, pe)(x), expected, 2e-6)
    torch.compiler.reset()
    close(torch.compile(model, backend="eager", fullgraph=True)(x), expected, 2e-6)
    for run in (loop, torch.compile(loop, backend="eager")):
        with pytest.raises(RuntimeError, match="ran outside its nn.TransformerEncoder.*manual_embed=True"):
            run(model.layers, x)
    attach(detach(model), pe, manual_embed=True)
    close(loop(model.layers, pe(x)), expected, 2e-6)
    close(model(x), expected, 2e-6)
    attach(detach(model), posenc.ALiBi(HEADS))
    close(loop(model.layers, x), model(x), 2e-6)


@pytest.mark.parametrize("wrapper", ["reentrant", "not reentrant", "compiled"])
def test_layers_may_be_checkpointed_or_compiled_one_by_one(wrapper):
    model, x = attach(encoder(), posenc.Sinusoidal(DIM)), torch.randn(3, LENGTH, DIM, requires_grad=True)
    (expected,) = torch.autograd.grad(model(x).sin().sum(), x)
    torch.compiler.reset()
    for layer in model.layers:
        if wrapper == "compiled":
            layer.compile(backend="eager", fullgraph=True)
        else:
            layer.forward = lambda x, own=layer.forward, **_: checkpoint(own, x, use_reentrant=wrapper == "reentrant")
    model(x).sin().sum().backward()
    close(x.grad, expected, 1e-5)


@pytest.mark.parametrize("norm_first", [False, True])
def test_weight_norm_before_or_after_attach(norm_first):
    model, x = encoder(), torch.randn(3, LENGTH, DIM)
    plain, attention = model(x), model.layers[0].self_attn
    rotated = attach(copy.deepcopy(model), posenc.Rotary(8))(x)
    steps = [lambda: attach(model, posenc.Rotary(8)), lambda: weight_norm(attention, "in_proj_weight")]
    for step in reversed(steps) if norm_first else steps:
        step()
    twin = copy.deepcopy(model)
    close(detach(model)(x), plain, 2e-6)
    close(twin(x), rotated, 2e-6)
    assert type(parametrize.remove_parametrizations(attention, "in_proj_weight")) is nn.MultiheadAttention
    parametrize.remove_parametrizations(twin.layers[0].self_attn, "in_proj_weight")
    close(twin(x), rotated, 2e-6)
    close(detach(twin)(x), plain, 2e-6)


def test_a_sequential_model_does_not_run_the_scheme_as_a_layer():
    layers = [nn.TransformerEncoderLayer(DIM, HEADS, 16) for _ in range(2)]
    model = attach(nn.Sequential(*layers), posenc.T5Bias(HEADS))
    assert list(model) == layers
    assert [key for key in model.state_dict() if "position" in key] == ["0.self_attn.position_encoding.weight"]


def test_copies_pickles_graphs_and_detach():
    model, x = encoder().eval(), torch.randn(3, LENGTH, DIM)

    def describe(model):
        return [(type(m), "_attachment" in vars(m), len(m._forward_pre_hooks)) for m in model.modules()]

    plain, description = model(x), describe(model)
    expected = attach(model, SCHEMES["t5"]())(x, src_key_padding_mask=PADDING)
    torch.save(model, file := io.BytesIO())
    twins = [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    torch.compiler.reset()
    exported = torch.export.export(model, (x,), {"src_key_padding_mask": PADDING}).module()
    for one in (*twins, torch.compile(model, fullgraph=True, backend="eager"), exported):
        close(one(x, src_key_padding_mask=PADDING), expected, 2e-6)
    for one in (*twins, model):
        one(x).sum().backward()
        assert one.position_encoding.weight.grad.any()
        assert torch.equal(detach(one)(x), plain)
        assert describe(one) == description
        assert one.use_nested_tensor


class OwnForward(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x)


@pytest.mark.parametrize(
    ("model", "pe", "message"),
    [
        (encoder, posenc.Rotary(DIM), "layers.0.self_attn: it has 2 heads of width 8, .*head_dim=16"),
        (encoder, posenc.ALiBi(4), "pass num_heads=2"),
        (encoder, posenc.Sinusoidal(8), "pass dim=16"),
        (encoder, posenc.Compose(posenc.Sinusoidal(DIM, seq_dim=0)), "without seq_dim"),
        (encoder, posenc.IndexColumn(), "wider"),
        (encoder, posenc.MultiAxisRotary(8), "coordinates"),
        (encoder, "rotary", "see posenc.build"),
        (lambda: encoder().layers[0], posenc.Sinusoidal(DIM), "layers in neither"),
        (lambda: nn.ModuleList([encoder(), encoder().layers[0]]), posenc.Sinusoidal(DIM), "layers in neither"),
        (lambda: nn.MultiheadAttention(DIM, HEADS, add_zero_attn=True), posenc.ALiBi(HEADS), "has no position"),
        (lambda: OwnForward(DIM, HEADS), posenc.ALiBi(HEADS), "forward of its own"),
        (lambda: nn.Linear(2, 2), posenc.ALiBi(HEADS), "no nn.MultiheadAttention"),
        (lambda: attach(encoder(), posenc.Encoding()), posenc.ALiBi(HEADS), "detach first"),
    ],
)
def test_what_does_not_fit_is_refused_and_nothing_changes(model, pe, message):
    model = model()
    before = [(module, type(module)) for module in model.modules()]
    with pytest.raises((TypeError, ValueError), match=message):
        attach(model, pe)
    assert [(module, type(module)) for module in model.modules()] == before


def test_the_scheme_can_be_swapped_and_an_integer_mask_is_refused():
    model, x = attach(encoder(), posenc.Learned(4, DIM)), torch.randn(3, LENGTH, DIM)
    model.position_encoding = model.position_encoding.resized(LENGTH)
    model(x).sum().backward()
    assert model.position_encoding.weight.grad is not None
    with pytest.raises(TypeError, match="must be boolean or floats"):
        attach(nn.MultiheadAttention(DIM, HEADS, batch_first=True), posenc.Encoding())(x, x, x, PADDING.long())


def test_detach_needs_the_model_that_was_attached():
    with pytest.raises(ValueError, match="no scheme attached"):
        detach(encoder())
    with pytest.raises(ValueError, match="larger model"):
        detach(attach(encoder(), posenc.ALiBi(HEADS)).layers[0])


@pytest.mark.parametrize("need_weights", [False, True])
def test_fewer_queries_under_the_causal_hint_are_the_last_rows(need_weights):
    layer = attach(nn.MultiheadAttention(16, 2, batch_first=True), posenc.Rotary(8), cross_attention=())
    x = torch.randn(2, 6, 16)
    whole, last = (layer(q, x, x, is_causal=True, need_weights=need_weights)[0] for q in (x, x[:, -2:]))
    torch.testing.assert_close(last, whole[:, -2:])


def test_each_layer_drops_by_its_own_mode():
    pe = posenc.Rotary(8)
    layers = attach(nn.ModuleList(nn.MultiheadAttention(16, 2, dropout=0.5) for _ in range(2)), pe).eval()
    layers[1].train()
    x = torch.randn(6, 2, 16)
    repeats = [torch.equal(*(layer(x, x, x, need_weights=False)[0] for _ in range(2))) for layer in layers]
    assert (repeats, pe.training) == ([True, False], False)


def test_a_subclass_of_a_layer_may_use_its_self_attention_for_anything():
    class Pooling(nn.TransformerEncoderLayer):
        def forward(self, x):
            return self.self_attn(x[:1], x, x)[0]

    with pytest.raises(ValueError, match=r"cross_attention=\['self_attn'\]"):
        attach(Pooling(16, 2), posenc.Rotary(8))(torch.randn(6, 2, 16))
