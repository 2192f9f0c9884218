/** 7. Angles in bfloat16, and positions on an image. */

import { chosen } from "explorer/cursor.js";
import { counted, fill, fillSlots, fixed, grouped, html } from "explorer/dom.js";
import { bfloat16, gridSinusoid, sinusoid, sinusoidInBfloat16 } from "explorer/encodings.js";
import { heatmap, patchMap } from "explorer/heatmap.js";
import { watch } from "explorer/state.js";
import { cosine, range } from "explorer/vectors.js";

const DIM = 32;
const POSITIONS = 32;
const KEPT = 8; // binary digits
const IMAGE_DIM = 256;
const SIDE = 14; // patches, as in ViT at 224 pixels

function drawPrecision(state) {
  const { start } = state;
  const positions = range(POSITIONS, start);
  const exact = positions.map((position) => sinusoid(position, DIM));
  const rounded = positions.map((position) => sinusoidInBfloat16(position, DIM));
  const axes = { x: { label: "channel" }, y: { label: "position", first: start } };
  const options = { ...axes, quantity: "value", height: 224, left: 80 };
  heatmap(state, "exact-chart", exact, options);
  const chart = heatmap(state, "rounded-chart", rounded, options);
  markMerged(chart, positions);
  explainRounding(start + chart.row);

  const errors = exact.flatMap((row, i) => row.map((value, j) => Math.abs(value - rounded[i][j])));
  fillSlots("precision-readout", {
    start: grouped(start),
    distinct: counted(new Set(rounded.map(String)).size, "distinct code"),
    error: fixed(Math.max(...errors), 6),
  });
}

function markMerged(chart, positions) {
  const x = chart.area.left + chart.area.width + 7;
  for (const value of new Set(positions.map(bfloat16))) {
    const rows = positions.filter((position) => bfloat16(position) === value);
    const [y1, y2] = [chart.up(rows[0] - 0.3), chart.up(rows.at(-1) + 0.3)];
    if (rows.length > 1) chart.draw("line", { class: "line second thick", x1: x, x2: x, y1, y2 });
  }
  chart.legend({ "at the right: rows that have merged": "second thick" });
}

function explainRounding(position) {
  const stored = bfloat16(position);
  const reach = Math.ceil(position / 2 ** (KEPT - 1));
  const merged = range(2 * reach + 1, position - reach).filter((other) => bfloat16(other) === stored);
  const [first, last, becomes] = [merged[0], merged.at(-1), stored].map(grouped);
  const several = merged.length === 2 ? `${first} and ${last} both` : `${first} to ${last} all`;
  const text = merged.length > 1 ? `Positions ${several} become ${becomes}.` : `Position ${first} stays apart.`;
  fill("merge-readout", html("b", {}, text));

  const middle = merged.length > 5 ? position : Math.ceil((merged[0] + merged.at(-1)) / 2);
  const rows = range(5, Math.max(middle - 2, 0)).map((other) => {
    const digits = other.toString(2);
    const lost = digits.length > KEPT ? [html("del", {}, digits.slice(KEPT))] : [];
    const cells = [html("td", {}, digits.slice(0, KEPT), lost), html("td", {}, grouped(bfloat16(other)))];
    const style = merged.length > 1 && merged.includes(other) ? "merged" : "";
    return html("tr", { class: style }, html("th", { scope: "row" }, grouped(other)), cells);
  });
  fill("digits", rows);
}

function drawImage(state) {
  const schemes = { flat: (i, j) => sinusoid(i * SIDE + j, IMAGE_DIM), grid: (i, j) => gridSinusoid(i, j, IMAGE_DIM) };
  for (const [name, encode] of Object.entries(schemes)) {
    const [row, column] = chosen(state, `${name}-chart`, [SIDE, SIDE]);
    const vector = encode(row, column);
    const similarity = range(SIDE).map((i) => range(SIDE).map((j) => cosine(vector, encode(i, j))));
    const axes = { x: { label: "column" }, y: { label: "row" } };
    patchMap(state, `${name}-chart`, similarity, { ...axes, limits: [0.4, 1] });
  }
}

export function addLimits() {
  for (const draw of [drawPrecision, drawImage]) watch("limits", draw);
}
