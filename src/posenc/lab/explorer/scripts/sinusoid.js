/** 3. The sinusoid, and the sentence worked through. */

import { fill, fillSlots, fixed, grouped, html } from "explorer/dom.js";
import { frequency, sinusoid, sinusoidTable } from "explorer/encodings.js";
import { cell, heatmap } from "explorer/heatmap.js";
import { read } from "explorer/sentence.js";
import { watch } from "explorer/state.js";
import { add, range } from "explorer/vectors.js";

function drawTable(state) {
  const { dim, base, length } = state;
  const table = sinusoidTable(length, dim, base);
  heatmap("table-chart", table, { x: "channel", y: "position", quantity: "value", height: 340, cursor: "cell" });

  const [position, channel] = cell(state.cell, length, dim);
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

function drawSums({ sentence, width }) {
  const { words, message } = read(sentence);
  const distinct = [...new Set(words)];
  const numbers = (label, vector) => [html("td", {}, label), ...vector.map((value) => html("td", {}, fixed(value, 6)))];
  const groups = words.map((word, position) => {
    const toy = range(width, 1).map((channel) => (distinct.indexOf(word) * width + channel) / 10);
    const waves = sinusoid(position, width);
    const name = html(
      "th",
      { scope: "rowgroup", rowspan: 3 },
      html("bdi", {}, word),
      html("small", {}, `position ${position}`),
    );
    return html(
      "tbody",
      {},
      html("tr", {}, name, numbers("embedding", toy)),
      html("tr", {}, numbers("+ PE", waves)),
      html("tr", {}, numbers("= sum", add(toy, waves))),
    );
  });
  const headers = ["word", "", ...range(width).map((channel) => `channel ${channel}`)];
  const head = headers.map((text) => html("th", { scope: "col" }, text));
  fill("sums", html("thead", {}, html("tr", {}, head)), groups);
  fill("sums-message", words.length === 1 ? "" : message);
}

export function addSinusoid() {
  for (const draw of [drawTable, drawSums]) watch("sinusoid", draw);
}
