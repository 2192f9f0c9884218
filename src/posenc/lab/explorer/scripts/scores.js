/** 5. What the sinusoid, RoPE, ALiBi and T5's buckets do to the attention scores. */

import { score } from "explorer/attention.js";
import { axes } from "explorer/chart.js";
import { data } from "explorer/data.js";
import { fillSlots, fixed, percent } from "explorer/dom.js";
import { bucket, rotate, sinusoid } from "explorer/encodings.js";
import { cell, heatmap } from "explorer/heatmap.js";
import { embedding } from "explorer/sentence.js";
import { watch } from "explorer/state.js";
import { t5Bias } from "explorer/transformer.js";
import { add, range, softmax, sum } from "explorer/vectors.js";

const DIM = 16;
const LENGTH = 32;
const AXES = { x: "key position", y: "query position" };

const everyPair = (vectors) => vectors.map((query) => vectors.map((key) => score(query, key)));
const causalBias = (bias) => range(LENGTH).map((query) => range(query + 1).map((key) => bias(query - key)));

function drawRotary(state) {
  const { shift } = state;
  const word = embedding("lion", DIM);
  const positions = range(LENGTH, shift);
  const added = everyPair(positions.map((position) => add(word, sinusoid(position, DIM))));
  const rotated = everyPair(positions.map((position) => rotate(word, position)));
  const options = { ...AXES, quantity: "score", cursor: "scoreCell", firstRow: shift, firstColumn: shift };
  heatmap("added-chart", added, { ...options, limits: [1, 4.5] });
  heatmap("rotary-chart", rotated, { ...options, limits: [-1, 1] });

  const [query, key] = cell(state.scoreCell, LENGTH, LENGTH);
  fillSlots("rotary-readout", {
    query: query + shift,
    key: key + shift,
    added: fixed(added[query][key], 6),
    rotated: fixed(rotated[query][key], 6),
  });
}

function drawAlibi({ alibiHead }) {
  const slope = data.standardSlopes[alibiHead];
  const scores = causalBias((placesBack) => -slope * placesBack);
  heatmap("alibi-chart", scores, { ...AXES, quantity: "added to the score", limits: [-8, 0], shape: [LENGTH, LENGTH] });

  const weights = softmax(scores.at(-1)).reverse();
  const chart = axes("alibi-weights", {
    x: { label: "places back", domain: [-0.5, LENGTH - 0.5], whole: true },
    y: { label: "attention weight", domain: [0, 0.4], format: percent },
  });
  chart.line([...weights.entries()], "first");
  for (const [placesBack, weight] of weights.entries()) chart.dot(placesBack, weight, "first", 3);
  fillSlots("alibi-readout", { slope: `1/${1 / slope}`, near: percent(sum(weights.slice(0, 4))) });
}

function drawT5({ t5Head, placesBack }) {
  const scores = causalBias((back) => t5Bias(t5Head, back));
  const limit = Math.ceil(Math.max(...scores.at(-1).map(Math.abs)));
  heatmap("t5-chart", scores, {
    ...AXES,
    quantity: "added to the score",
    limits: [-limit, limit],
    shape: [LENGTH, LENGTH],
  });

  const places = range(161);
  const chart = axes("t5-buckets", {
    x: { label: "places back", domain: [0, places.at(-1)] },
    y: { label: "bucket", domain: [0, 32] },
  });
  const steps = places.slice(0, -1).flatMap((back) => [back, back + 1].map((edge) => [edge, bucket(back)]));
  chart.rule(placesBack);
  chart.line(steps, "first");
  chart.dot(placesBack, bucket(placesBack), "second", 5);

  const shared = places.filter((back) => bucket(back) === bucket(placesBack));
  const span = shared.at(-1) === places.at(-1) ? `${shared[0]} and beyond` : `${shared[0]} to ${shared.at(-1)}`;
  fillSlots("t5-readout", {
    placesBack,
    bucket: bucket(placesBack),
    span: shared.length === 1 ? "that distance alone" : `distances ${span}`,
    bias: fixed(t5Bias(t5Head, placesBack), 6),
  });
}

export function addScores() {
  for (const draw of [drawRotary, drawAlibi, drawT5]) watch("scores", draw);
}
