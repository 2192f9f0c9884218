import pytest
import torch

import posenc
from posenc.lab import Cache, Transformer
from tests.oracle import close

pytestmark = pytest.mark.usefixtures("device")
every_scheme = pytest.mark.parametrize("name", posenc.SCHEMES)


def make(encoding, causal=True):
    model = Transformer(50, dim=16, num_heads=2, num_layers=2, encoding=encoding, causal=causal).double()
    for weight in model.encoding.parameters():
        weight.data.normal_()  # large enough that a wrong position shows
    return model


def decode(model, tokens, first, **prompt):
    cache = Cache()
    length = {"length": prompt["length"]} if "length" in prompt else {}
    steps = [model(tokens[:, :first], cache=cache, **prompt)]
    steps += [model(part, cache=cache, **length) for part in tokens[:, first:].tensor_split([1, 3], 1)]
    return torch.cat(steps, 1)


@every_scheme
def test_cached_decoding(name):
    model, tokens = make(name), torch.randint(50, (2, 12))
    assert model(tokens).shape == (2, 12, 50)
    close(decode(model, tokens, 5), model(tokens), 1e-12)
    at = torch.tensor([[3, 9, 10, 20, 21, *range(22, 29)], list(range(40, 52))])
    close(decode(model, tokens, 5, positions=at[:, :5]), model(tokens, at), 1e-12)


def test_decoding_across_the_trained_length():
    model, tokens = make(posenc.Rotary(8, scaling=posenc.scaling.DynamicNTK(4, 6))), torch.randint(50, (2, 12))
    close(decode(model, tokens, 5, length=12), model(tokens), 1e-12)


@every_scheme
@pytest.mark.parametrize("causal", [False, True])
def test_padding(name, causal):
    model, tokens = make(name, causal), torch.randint(50, (2, 12))
    mask = torch.tensor([[0, 0, 0] + [1] * 9, [1, 1, 0, 1, 0] + [1] * 7]).bool()
    outs = [model(tokens, mask=mask), *([decode(model, tokens, 5, mask=mask[:, :5])] if causal else [])]
    for out in outs:
        for row in range(2):
            close(out[row, mask[row]], model(tokens[row, mask[row]][None])[0], 1e-12)


@every_scheme
@pytest.mark.parametrize("causal", [False, True])
def test_packed_documents(name, causal):
    model, tokens, documents = make(name, causal), torch.randint(50, (2, 12)), torch.tensor([4] * 3 + [2] * 9)
    apart = torch.cat([model(part) for part in tokens.split([3, 9], 1)], 1)
    close(model(tokens, documents=documents), apart, 1e-12)
    if causal:
        close(decode(model, tokens, 5, documents=documents[:5]), apart, 1e-12)
        cache = Cache()
        steps = [model(tokens[:, n : n + 1], documents=documents[n : n + 1], cache=cache) for n in range(12)]
        close(torch.cat(steps, 1), apart, 1e-12)


@every_scheme
def test_shuffled_tokens_with_their_positions(name):
    model, tokens, order = make(name, causal=False), torch.randint(50, (2, 12)), torch.randperm(12)
    expected = model(tokens)[:, order]
    close(model(tokens[:, order], order), expected, 1e-12)
    assert torch.allclose(model(tokens[:, order]), expected) == (name == "none")


@every_scheme
def test_one_seed_gives_every_scheme_the_same_shared_weights(name):
    states = []
    for scheme in ("none", name):
        torch.manual_seed(1)
        states.append(make(scheme).state_dict())
    assert all(torch.equal(states[1][key], weight) for key, weight in states[0].items())


def test_wrong_arguments():
    tokens = torch.zeros(2, 3, dtype=torch.int64)
    with pytest.raises(ValueError, match="needs causal=True"):
        make("none", causal=False)(tokens, cache=Cache())
    with pytest.raises(ValueError, match="mask has shape"):
        make("none")(tokens, mask=torch.ones(2, 4, dtype=torch.bool))
    with pytest.raises(ValueError, match="multiple of num_heads=3"):
        Transformer(5, dim=16, num_heads=3, num_layers=1, encoding="none")
    with pytest.raises(ValueError, match="seq_dim=1"):
        make(posenc.Rotary(8, seq_dim=1))
    with pytest.raises(ValueError, match="vocab_size=50"):
        make("none")(tokens.cpu() + 50)
    model, cache = make(posenc.Learned(4, 16)), Cache()
    model(tokens, cache=cache)
    with pytest.raises(ValueError, match="max_length=4"):
        model(tokens, cache=cache)
    with pytest.raises(ValueError, match="batch of 2, but tokens has 1"):
        model(tokens[:1], cache=cache)
    assert cache.length == 3


def test_decoding_past_the_original_length_needs_a_length():
    model, tokens = make(posenc.Rotary(8, scaling=posenc.scaling.DynamicNTK(4, 6))), torch.randint(50, (2, 7))
    model(tokens[:, :6], cache=(cache := Cache()))
    with pytest.raises(ValueError, match="pass the final length="):
        model(tokens[:, 6:], cache=cache)
