import pytest
import torch

from posenc import IndexColumn, Learned, Sinusoidal, positions
from tests.oracle import close


def test_loads_an_embedding_and_trains_only_the_rows_used():
    embedding, pe = torch.nn.Embedding(10, 4), Learned(10, 4)
    pe.load_state_dict(embedding.state_dict())
    out = pe(torch.zeros(2, 3, 4), offset=2)
    close(out, embedding(torch.tensor([[2, 3, 4]] * 2)), 0)
    out.sum().backward()
    assert pe.weight.grad[:, 0].tolist() == [0, 0, 2, 2, 2, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("start", [0, 2])
def test_positions_outside_the_table(start):
    pe, x = Learned(5000, 2, start=start), torch.zeros(2, 2)
    with pytest.raises(ValueError, match="position 5000 .*5001 tokens.*max_length=5000"):
        pe(torch.zeros(5001, 2))
    for wrong in (-1, 5000):
        for attempt in (
            lambda p: pe(x, torch.tensor([0, p])),
            lambda p: pe(x[:1], offset=p),
            lambda p: pe.table(1, offset=p),
            lambda p: pe.encode(torch.tensor(p)),
        ):
            with pytest.raises(ValueError, match=f"position {wrong} .*max_length=5000"):
                attempt(wrong)
    with pytest.raises(TypeError, match="positions must be integers"):
        pe(x, torch.tensor([0.5, 1]))


def test_a_compiled_graph_refuses_a_negative_position():
    compiled = torch.compile(Learned(8, 2, start=2), fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match="max_length=8"):
        compiled(torch.zeros(1, 2), torch.tensor([-1]))


def test_tables_of_bert_roberta_and_bart():
    from transformers import BertConfig, RobertaConfig
    from transformers.models.bart.modeling_bart import BartLearnedPositionalEmbedding
    from transformers.models.bert.modeling_bert import BertEmbeddings
    from transformers.models.roberta.modeling_roberta import RobertaEmbeddings

    ids, size = torch.tensor([[5, 6, 7, 8], [1, 1, 5, 6]]), {"vocab_size": 9, "hidden_size": 12}
    for theirs, start, at in (
        (BertEmbeddings(BertConfig(**size)).eval(), 0, None),
        (RobertaEmbeddings(RobertaConfig(**size)).eval(), 2, positions.from_mask(ids != 1)),
    ):
        pe = Learned.from_weight(theirs.position_embeddings.weight, start=start)
        ours = theirs.LayerNorm(pe(theirs.word_embeddings(ids) + theirs.token_type_embeddings.weight[0], at))
        close(ours[ids != 1], theirs(ids)[ids != 1])
    bart = BartLearnedPositionalEmbedding(16, 12)
    pe = Learned.from_weight(bart.weight, start=2)
    assert pe.max_length == 16
    close(pe.table(4, offset=3), bart(ids, 3).reshape(-1, 4, 12)[0], 0)


def test_resizing():
    weight = torch.tensor([[9.0], [8.0], [0.0], [2.0], [6.0]])
    pe = Learned.from_weight(weight, start=2, input_scale=3)
    stretched, longer = pe.resized(5), pe.resized(6, "append")
    assert stretched.weight.flatten().tolist() == [9, 8, 0, 1, 2, 4, 6]
    assert torch.equal(pe.resized(3).weight, weight)
    assert torch.equal(longer.weight[:5], weight)
    assert (stretched.input_scale, longer.max_length, longer.weight.is_leaf) == (3, 6, True)
    assert pe.half().resized(4).weight.dtype == torch.float16
    assert pe.weight.data_ptr() != weight.data_ptr()
    with pytest.raises(ValueError, match="cannot shrink max_length from 3 to 2"):
        pe.resized(2, "append")


def test_sinusoidal_start():
    pe = Learned(6, 4, start=1, init="sinusoidal")
    close(pe.weight[0], [0] * 4, 0)
    close(pe.resized(9, "append").table(9), Sinusoidal(4).table(9))


def test_absurd_sizes():
    with pytest.raises(ValueError, match=r"limit of 2\^36"):
        Learned(10**12, 512)


def test_index_column():
    assert IndexColumn()(torch.zeros(3, 1), offset=10).tolist() == [[0, 11], [0, 12], [0, 13]]
    assert IndexColumn()(torch.zeros(256, 1, dtype=torch.bfloat16))[-1, 1] == 256
    with pytest.raises(ValueError, match="bfloat16 cannot hold the index 257"):
        IndexColumn()(torch.zeros(257, 1, dtype=torch.bfloat16))


@pytest.mark.pretrained
def test_in_place_of_distilgpt2s_table():
    from transformers import AutoModelForCausalLM

    model, ids = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval(), torch.randint(50000, (2, 40))
    gpt2 = model.transformer
    with torch.no_grad():
        expected, pe = model(ids).logits, Learned.from_weight(gpt2.wpe.weight)
        gpt2.wpe.weight.zero_()
        assert torch.equal(model(inputs_embeds=pe(gpt2.wte(ids))).logits, expected)


@pytest.mark.parametrize("start", [0, 2])
def test_resizing_keeps_the_first_rows_as_long_clip_does(start):
    pe = Learned.from_weight(torch.arange(-start, 77.0)[:, None], start=start)
    rows = pe.resized(248, keep=20).weight[:, 0]
    assert rows.tolist() == [*range(-start, 20), *(20 + step / 4 for step in range(228))]
    with pytest.raises(ValueError, match="keep must be at most 76"):
        pe.resized(248, keep=77)


def test_repeating_a_table_keeps_the_reserved_rows_and_every_position():
    pe = Learned.from_weight(torch.arange(5.0)[:, None], start=2)
    longer = pe.resized(7, method="repeat")
    assert longer.weight.flatten().tolist() == [0, 1, 2, 3, 4, 2, 3, 4, 2]
    assert longer.weight.requires_grad
    assert longer.weight.data_ptr() != pe.weight.data_ptr()
    with pytest.raises(ValueError, match="keeps every row"):
        pe.resized(7, "repeat", keep=1)
