/** 5. What the sinusoid, RoPE, ALiBi and T5's buckets do to the attention scores. */

import { score } from "explorer/attention.js";
import { axes } from "explorer/chart.js";
import { data } from "explorer/data.js";
import { counted, fillSlots, fixed, percent } from "explorer/dom.js";
import { bucket, rotate, sinusoid } from "explorer/encodings.js";
import { heatmap } from "explorer/heatmap.js";
import { embedding } from "explorer/sentence.js";
import { watch } from "explorer/state.js";
import { t5Bias } from "explorer/transformer.js";
import { add, range, softmax, sum } from "explorer/vectors.js";

const DIM = 16;
const LENGTH = 32;
const WORD = embedding("lion", DIM);
export const AXES = { x: { label: "key position" }, y: { label: "query position" } };
const CAUSAL = { ...AXES, quantity: "bias", shape: [LENGTH, LENGTH] };
/** The range of the scores of one repeated word. */
export const LIMITS = { sinusoidal: [1, 4.5], rotary: [0, 1] };

const causalBias = (bias) => range(LENGTH).map((query) => range(query + 1).map((key) => bias(query - key)));

/** Query by key. `place` and `turn` are as in `run` of transformer.js. */
export function repeatedWordScores(scheme, { place = (index) => index, turn = rotate }) {
  const encode = (position) => (scheme === "rotary" ? turn(WORD, position) : add(WORD, sinusoid(position, DIM)));
  const vectors = range(LENGTH).map((index) => encode(place(index)));
  return vectors.map((query) => vectors.map((key) => score(query, key)));
}

function drawRotary(state) {
  const { shift } = state;
  const options = { x: { ...AXES.x, first: shift }, y: { ...AXES.y, first: shift }, quantity: "score" };
  for (const [id, scheme] of Object.entries({ "added-chart": "sinusoidal", "rotary-chart": "rotary" })) {
    const scores = repeatedWordScores(scheme, { place: (index) => index + shift });
    heatmap(state, id, scores, { ...options, limits: LIMITS[scheme] });
  }
}

function drawAlibi(state) {
  const slope = data.standardSlopes[state.alibiHead];
  const scores = causalBias((placesBack) => -slope * placesBack);
  heatmap(state, "alibi-chart", scores, { ...CAUSAL, limits: [-8, 0] });

  const weights = softmax(scores.at(-1)).reverse();
  const chart = axes("alibi-weights", {
    x: { label: "places back", domain: [-0.5, LENGTH - 0.5], whole: true },
    y: { label: "attention weight", domain: [0, 0.4], format: percent },
  });
  chart.line([...weights.entries()], "first");
  for (const [placesBack, weight] of weights.entries()) chart.dot(placesBack, weight, "first", 3);
  fillSlots("alibi-readout", { slope: `1/${1 / slope}`, near: percent(sum(weights.slice(0, 4))) });
}

function drawT5(state) {
  const { t5Head, placesBack } = state;
  const scores = causalBias((back) => t5Bias(t5Head, back));
  const limit = Math.ceil(Math.max(...scores.at(-1).map(Math.abs)));
  heatmap(state, "t5-chart", scores, { ...CAUSAL, limits: [-limit, limit] });

  const places = range(161);
  const chart = axes("t5-buckets", {
    x: { label: "places back", domain: [0, places.at(-1)] },
    y: { label: "bucket", domain: [0, 32] },
  });
  const steps = places.slice(0, -1).flatMap((back) => [back, back + 1].map((edge) => [edge, bucket(back)]));
  const untrained = places.find((back) => bucket(back) > bucket(data.trainedLength - 1));
  chart.band(untrained, places.at(-1));
  chart.rule(placesBack);
  chart.line(steps, "first");
  chart.dot(placesBack, bucket(placesBack), "second", 5);
  chart.legend({ "the bucket": "first", "your key": "dot second", untrained: "band" });

  const shared = places.filter((back) => bucket(back) === bucket(placesBack));
  const span = shared.at(-1) === places.at(-1) ? `${shared[0]} and beyond` : `${shared[0]} to ${shared.at(-1)}`;
  fillSlots("t5-readout", {
    placesBack: counted(placesBack, "place"),
    bucket: bucket(placesBack),
    span: shared.length === 1 ? "that distance alone" : `distances ${span}`,
    bias: fixed(t5Bias(t5Head, placesBack), 6),
    origin: placesBack < untrained ? "which it learned" : "which is untrained: no text reached this bucket",
  });
}

export function addScores() {
  for (const draw of [drawRotary, drawAlibi, drawT5]) watch("scores", draw);
}
