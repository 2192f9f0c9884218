/** posenc.lab.Transformer, forward only, on the weights that came with the page. */

import { attend } from "explorer/attention.js";
import { data, unpack } from "explorer/data.js";
import { bucket, rotate, sinusoid } from "explorer/encodings.js";
import { add, range, sum } from "explorer/vectors.js";

const decoded = new Map();

function weight(model, name) {
  const key = `${model}.${name}`;
  if (!decoded.has(key)) decoded.set(key, unpack(data.weights[model][name]));
  return decoded.get(key);
}

export const t5Bias = (head, placesBack) => weight("t5", "encoding.weight")[bucket(placesBack) * data.heads + head];

/** Each scheme acts in one of three places. One with weights brings them from the model that was trained with it. */
const SCHEMES = {
  none: {},
  index: { embed: (x, position) => linear("index", "narrow", [...x, position + 1]) },
  sinusoidal: { embed: (x, position) => add(x, sinusoid(position, data.dim)) },
  learned: { embed: (x, position) => add(x, row("learned", "encoding", position)) },
  rotary: { turn: rotate },
  alibi: { bias: (head, placesBack) => -data.modelSlopes[head] * placesBack },
  t5: { bias: t5Bias },
};

/**
 * The logits at each position, and the attention weights of every head, layer by layer. A `bug` may give each token
 * another `place` than its index, or `turn` it otherwise.
 */
export function run(model, ids, scheme = model, bug = {}) {
  const {
    embed = (x) => x,
    turn = (x) => x,
    bias = () => 0,
    place = (index) => index,
  } = { ...SCHEMES[scheme], ...bug };
  const turned = (vectors) => vectors.map((x, index) => turn(x, place(index)));
  const width = data.dim / data.heads;
  const attention = [];
  let xs = ids.map((id, index) => embed(row(model, "embedding", id), place(index)));

  for (const layer of range(data.layers).map((index) => `layers.${index}`)) {
    const qkv = xs.map((x) => linear(model, `${layer}.qkv.1`, layerNorm(model, `${layer}.qkv.0`, x)));
    const heads = range(data.heads).map((head) => {
      const starts = range(3).map((part) => part * data.dim + head * width);
      const [q, k, v] = starts.map((start) => qkv.map((x) => x.slice(start, start + width)));
      return attend(turned(q), turned(k), v, { causal: true, bias: (placesBack) => bias(head, placesBack) });
    });
    attention.push(...heads.map((head) => head.weights));
    xs = xs.map((x, position) => {
      const attended = heads.flatMap((head) => head.vectors[position]);
      return feedForward(model, `${layer}.feed_forward`, add(x, linear(model, `${layer}.out`, attended)));
    });
  }
  return { logits: xs.map((x) => linear(model, "head", layerNorm(model, "norm", x))), attention };
}

function row(model, name, index) {
  return Array.from(weight(model, `${name}.weight`).subarray(index * data.dim, (index + 1) * data.dim));
}

function feedForward(model, name, x) {
  const hidden = linear(model, `${name}.1`, layerNorm(model, `${name}.0`, x));
  return add(x, linear(model, `${name}.3`, hidden.map(gelu)));
}

function linear(model, name, x) {
  const [matrix, bias] = [weight(model, `${name}.weight`), weight(model, `${name}.bias`)];
  const out = [];
  for (let i = 0; i < bias.length; i++) {
    let total = bias[i];
    for (let j = 0; j < x.length; j++) total += matrix[i * x.length + j] * x[j];
    out.push(total);
  }
  return out;
}

function layerNorm(model, name, x) {
  const [gain, bias] = [weight(model, `${name}.weight`), weight(model, `${name}.bias`)];
  const mean = sum(x) / x.length;
  const deviation = Math.sqrt(sum(x.map((value) => (value - mean) ** 2)) / x.length + 1e-5);
  return x.map((value, index) => ((value - mean) / deviation) * gain[index] + bias[index]);
}

/** x·Φ(x), with the series Φ(x) = 1/2 + φ(x)·(x + x³/3 + x⁵/(3·5) + …). Past 7, Φ is within 2e-12 of 0 or 1. */
function gelu(x) {
  if (Math.abs(x) > 7) return Math.max(x, 0);
  let series = 0;
  for (let term = x, n = 3; Math.abs(term) > 1e-12; n += 2) {
    series += term;
    term *= (x * x) / n;
  }
  return x * (0.5 + (series * Math.exp((-x * x) / 2)) / Math.sqrt(2 * Math.PI));
}
