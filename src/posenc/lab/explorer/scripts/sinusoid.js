/** 3. The sinusoid, and the sentence worked through. */

import { card } from "explorer/cards.js";
import { fill, fillSlots, fixed, grouped } from "explorer/dom.js";
import { frequency, sinusoid, sinusoidTable } from "explorer/encodings.js";
import { heatmap } from "explorer/heatmap.js";
import { read } from "explorer/sentence.js";
import { watch } from "explorer/state.js";
import { add, range } from "explorer/vectors.js";

function drawTable(state) {
  const { dim, base, length } = state;
  const table = sinusoidTable(length, dim, base);
  const options = { x: { label: "channel" }, y: { label: "position" }, quantity: "value", height: 340 };
  const { row: position, column: channel } = heatmap(state, "table-chart", table, options);
  const pair = Math.floor(channel / 2);
  fillSlots("cell-formula", {
    position,
    channel,
    dim,
    base,
    wave: channel % 2 ? "cos" : "sin",
    even: 2 * pair,
    angle: fixed(position * frequency(pair, dim, base), 6),
    value: fixed(table[position][channel], 6),
  });
  const turn = (index) => (2 * Math.PI) / frequency(index, dim, base);
  fillSlots("turn-readout", {
    pair,
    turn: grouped(Number(turn(pair).toFixed(1))),
    slowest: grouped(Math.round(turn(dim / 2 - 1))),
  });
}

function drawSums({ sentence, width, base }) {
  const { words, message } = read(sentence);
  const distinct = [...new Set(words)];
  const cards = words.map((word, position) => {
    const toy = range(width, 1).map((channel) => (distinct.indexOf(word) * width + channel) / 10);
    const waves = sinusoid(position, width, base);
    return card(word, ` at position ${position}`, { embedding: toy, "+ PE": waves, "= sum": add(toy, waves) });
  });
  fill("sums", cards);
  fillSlots("sums-base", { base: grouped(base) });
  fill("sums-message", words.length === 1 ? "" : message);
}

export function addSinusoid() {
  for (const draw of [drawTable, drawSums]) watch("sinusoid", draw);
}
