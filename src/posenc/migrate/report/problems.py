"""Each fault that an audit can name."""

from typing import Literal, NamedTuple

Problem = Literal[
    "not_relative",
    "wrong_axis",
    "constant",
    "no_positions",
    "order_blind",
    "wrong_frequencies",
    "merged_positions",
    "one_sided_bias",
    "cache_positions",
    "differs",
]


class Advice(NamedTuple):
    meaning: str
    cause: str
    remedy: str
    weights: str  # whether trained ones survive the remedy


_RETRAIN = "Trained weights have adapted to it, so retrain after the fix"
ADVICE: dict[Problem, Advice] = {
    "not_relative": Advice(
        "Queries or keys are turned, but a score is not a function of distance alone",
        "Angles laid out in halves while channels are swapped in pairs, or the reverse; a wrong sign; a table for the "
        "model's width and not the head's; only the queries turned; a rotation before the projections",
        "Turn both queries and keys, after their projection and head by head. cat(angles, angles) goes with swapping "
        "the halves, and repeat_interleave(2) with swapping neighbours. posenc.Rotary(head_dim).rotate(q, k) does this",
        _RETRAIN,
    ),
    "wrong_axis": Advice(
        "Another axis is taken for the sequence, so what counts is not a token's place in the text",
        "pe[:x.size(0)] or batch_first=False on batch-first input; a rotation of (batch, seq, heads, dim) that takes "
        "the length from axis -2",
        "Count along the sequence: x + pe[:, :x.size(1)] for (batch, seq, dim), and seq_dim=1 to rotate (batch, seq, "
        "heads, dim). If it is the example whose batch is on another axis, pass batch_dim= instead",
        _RETRAIN,
    ),
    "constant": Advice(
        "An encoding does the same to every position",
        "One row of the table in place of a slice; a result that is not assigned",
        "Take a slice, pe[:, :x.size(1)] with the colon, and use what the encoding returns",
        _RETRAIN,
    ),
    "no_positions": Advice(
        "No table, rotation, bias, convolution or recurrence tells the model where a token is",
        "An encoding that is never called, or whose result is dropped; a frozen table of zeros; an angle made from the "
        "channel's index. A causal mask hides this, since the model still learns something of order from it",
        "Call the encoding and use its result, or call posenc.attach(model, encoding). A model without positions may "
        "also be meant",
        _RETRAIN,
    ),
    "order_blind": Advice(
        "The model cannot see order: shuffling the tokens only shuffles its output",
        "No encoding, or one that counts along another axis",
        "Add an encoding to the embeddings, or call posenc.attach(model, encoding). If it has one, check that its "
        "attention layers' batch_first fits the input",
        _RETRAIN,
    ),
    "wrong_frequencies": Advice(
        "The frequencies are not the paper's",
        "2 * i / d where i is already even; i - 1 where i starts at 0; integer division",
        "Give both channels of pair k the frequency base ** (-2 * k / d), with k from 0",
        _RETRAIN,
    ),
    "merged_positions": Advice(
        "Positions are counted in a 16-bit float, which cannot tell them apart",
        "torch.arange(n, dtype=x.dtype), or a buffer that was cast with the model",
        "Keep positions and angles in float32, and cast only the result",
        "Weights trained in float32, or on shorter input, can stay. Others need fine-tuning",
    ),
    "one_sided_bias": Advice(
        "A bias keeps rising with distance on one side, so attention goes to the furthest tokens there",
        "ALiBi's causal form, slope * (j - i), in attention that looks both ways; a wrong sign",
        "Use -slope * abs(j - i), as posenc.ALiBi does",
        _RETRAIN,
    ),
    "cache_positions": Advice(
        "While decoding, a query or key stands elsewhere than it would in one full pass",
        "Positions that start at 0 in each call; the cache's size taken for the position after it has dropped keys, "
        "or after a lower layer has grown it; is_causal=True with fewer queries than keys",
        "Count the tokens so far once for each step, before any layer runs, and give every layer that offset",
        "Trained weights can stay, since training does not use the cache",
    ),
    "differs": Advice(
        "It places tokens otherwise than the reference does",
        "A setting that was left at its default; weights that were made for the other layout",
        "Take the reference's settings, which posenc.pretrained.from_config reads from a config",
        "Weights that were trained with the reference can stay",
    ),
}
