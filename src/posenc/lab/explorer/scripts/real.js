/** 8. What real models learned. panels.py reduced each to its pictures. */

import { axes } from "explorer/chart.js";
import { addCursor, chosen } from "explorer/cursor.js";
import { data, unpack } from "explorer/data.js";
import { fill, grouped, rough } from "explorer/dom.js";
import { cellAxis, heatmap, labelAt, patchMap } from "explorer/heatmap.js";
import { watch } from "explorer/state.js";
import { range } from "explorer/vectors.js";

const END = "trained length, by its config";

const inRows = (values, count) => {
  const width = values.length / count;
  return range(count).map((row) => values.subarray(row * width, (row + 1) * width));
};

function drawMatrix(state, id, panel) {
  heatmap(state, id, panel.values, { ...panel, format: rough, height: 340 });
}

/** A matrix, and its chosen row as a curve. */
function drawRows(state, id, panel) {
  const { x, y, end, values, quantity } = panel;
  const columns = panel.columns ?? values[0].length;
  const options = { ...panel, shape: [values.length, columns], format: rough, height: 170, blank: "past the table" };
  const map = heatmap(state, id, values, options);

  const curve = Array.from(values[map.row], (value, column) => [labelAt(x, column), value]);
  const [low, high] = [Math.min(...values[map.row]), Math.max(...values[map.row])];
  const margin = (high - low) / 20 || 1;
  const across = cellAxis(x, columns);
  const chart = axes(`${id}-row`, {
    x: across,
    y: { label: quantity, domain: [low - margin, high + margin] },
    height: 110,
  });
  chart.line(curve, "first thin");
  if (map.column in curve) chart.dot(...curve[map.column], "second");
  const entries = { [`${y.label} ${labelAt(y, map.row)}`]: "first thin", "your cell": "dot second" };
  if (end && across.domain[0] <= end && end <= across.domain[1]) {
    for (const each of [map, chart]) each.rule(end);
    entries[END] = "rule";
  }
  chart.legend(entries);
}

function drawPatches(state, id, panel) {
  const [rows, columns] = panel.grid;
  const [row, column] = chosen(state, id, panel.grid);
  const similarity = inRows(panel.values[row * columns + column], rows);
  patchMap(state, id, similarity, { x: panel.x, y: panel.y, limits: panel.limits, format: rough });
}

function drawWavelengths(state, id, { wavelengths, unscaled, end }) {
  const points = (lengths = []) => lengths.flatMap((length, pair) => (length ? [[pair, Math.log10(length)]] : []));
  const [now, before] = [points(wavelengths), points(unscaled)];
  const powers = [0, 1, Math.log10(end ?? 1), ...[...now, ...before].map(([, power]) => power)];
  const domain = [Math.floor(Math.min(...powers)), Math.ceil(Math.max(...powers))];
  const format = (power) => (Math.abs(power) < 6 ? grouped(10 ** power) : `1e${power}`);
  const x = cellAxis({ label: "pair" }, wavelengths.length);
  const y = { label: "positions in one turn", domain, whole: true, format };
  const chart = axes(id, { x, y, height: 240, left: 76 });
  for (const point of before) chart.dot(...point, "second hollow", 4);
  for (const point of now) chart.dot(...point, "first", 2.5);
  const entries = unscaled
    ? { "as it runs": "dot first", "before its scaling": "dot second hollow" }
    : { "a pair": "dot first" };
  if (end) {
    chart.level(Math.log10(end));
    entries[END] = "rule";
  }
  chart.legend(entries);

  const shape = [1, wavelengths.length];
  const [, pair] = chosen(state, id, shape);
  addCursor(chart, [0, pair], shape);
  const turn = wavelengths[pair] ? `turns once in ${rough(wavelengths[pair])} positions` : "does not turn";
  fill(`${id}-reading`, `Pair ${pair} ${turn}${unscaled ? `; before scaling, in ${rough(unscaled[pair])}` : ""}.`);
}

const DRAW = { matrix: drawMatrix, rows: drawRows, patches: drawPatches, wavelengths: drawWavelengths };

export function addReal() {
  for (const [key, { parts }] of Object.entries(data.exhibits)) {
    for (const [number, { panels }] of parts.entries()) {
      for (const [index, packed] of panels.entries()) {
        const panel = { ...packed, values: packed.values && inRows(unpack(packed.values), packed.shape[0]) };
        watch(`${key}${number}`, (state) => DRAW[panel.kind](state, `${key}${number}-${index}`, panel));
      }
    }
  }
}
