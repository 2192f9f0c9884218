/** 2. The index, the index over the length, and a binary counter. */

import { axes } from "explorer/chart.js";
import { fillSlots, fixed, grouped } from "explorer/dom.js";
import { embedding } from "explorer/sentence.js";
import { watch } from "explorer/state.js";
import { cosine, range } from "explorer/vectors.js";

const DIM = 8;
const SHORT = 5; // words
const BITS = 5;

function drawIndex({ index }) {
  const [lion, tiger] = ["lion", "tiger"].map((word) => [...embedding(word, DIM), index]);
  const chart = axes("index-chart", {
    x: {
      label: "channel",
      domain: [-0.6, DIM + 0.6],
      ticks: range(DIM + 1),
      format: (n) => (n < DIM ? `${n}` : "index"),
    },
    y: { label: "value", domain: [-Math.max(1, index / 10), Math.max(1, index)] },
    height: 170,
    left: 62,
  });
  const width = 0.36 * (chart.across(1) - chart.across(0));
  [lion, tiger].forEach((vector, side) => {
    vector.forEach((value, channel) => {
      const [x, y] = [chart.across(channel) + (side - 1) * width, chart.up(Math.max(value, 0))];
      const height = Math.max(1, Math.abs(chart.up(value) - chart.up(0)));
      chart.draw("rect", { class: side ? "bar second hollow" : "bar first", x, y, width: width - 2, height });
    });
  });
  chart.legend({ lion: "bar first", tiger: "bar second hollow" });
  fillSlots("index-readout", { index: grouped(index), similarity: fixed(cosine(lion, tiger), 5) });
}

function drawShare({ words }) {
  const lengths = [words, SHORT];
  const chart = axes("share-chart", {
    x: { label: "index ÷ length", domain: [0, 1.02] },
    y: { label: "words in the text", domain: [-0.6, 1.6], ticks: [0, 1], format: (row) => `${lengths[row]}` },
    height: 110,
  });
  lengths.forEach((length, row) => {
    for (const index of range(length, 1)) chart.dot(index / length, row, "first", 3);
    chart.dot(3 / length, row, "second hollow", 6);
  });
  chart.legend({ "a word": "dot first", "the third word": "dot second hollow" });
  fillSlots("share-readout", { words, third: fixed(3 / words, 3), step: fixed(1 / words, 3) });
}

/** Negative where the bit of the nearest whole position is 0, and positive where it is 1. */
export const wave = (bit, position) => -Math.sin((Math.PI * (position + 0.5)) / 2 ** bit);

function drawCounter({ count, smooth }) {
  const share = smooth / 100;
  const level = (bit, at) => share * wave(bit, at) + (1 - share) * Math.sign(wave(bit, at));
  const height = (bit, at) => bit - 0.36 * level(bit, at);
  const chart = axes("counter-chart", {
    x: { label: "position", domain: [-0.5, 2 ** BITS - 0.5], whole: true },
    y: { label: "channel", domain: [BITS - 0.5, -0.5], ticks: range(BITS) },
    height: 230,
  });
  const places = range(2 ** BITS * 20).map((step) => (step + 0.5) / 20 - 0.5);
  chart.rule(count);
  for (const bit of range(BITS)) {
    chart.line(
      places.map((at) => [at, height(bit, at)]),
      "first",
    );
    chart.dot(count, height(bit, count), "second", 5);
  }
  chart.legend({ "a channel, from 0 to 1": "first", "your position": "rule", "its code": "dot second" });
  const values = range(BITS).map((bit) => fixed((level(bit, count) + 1) / 2, smooth ? 2 : 0));
  fillSlots("counter-readout", { count, values: values.join(", ") });
}

export function addAttempts() {
  for (const draw of [drawIndex, drawShare, drawCounter]) watch("attempts", draw);
}
