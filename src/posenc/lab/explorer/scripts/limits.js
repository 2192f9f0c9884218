/** 7. Angles in bfloat16, and positions on an image. */

import { fillSlots, fixed, grouped } from "explorer/dom.js";
import { gridSinusoid, sinusoid, sinusoidInBfloat16 } from "explorer/encodings.js";
import { cell, heatmap } from "explorer/heatmap.js";
import { watch } from "explorer/state.js";
import { cosine, range } from "explorer/vectors.js";

const DIM = 32;
const POSITIONS = 32;
const IMAGE_DIM = 256;
const SIDE = 14; // patches, as in ViT at 224 pixels

function drawPrecision({ start }) {
  const positions = range(POSITIONS, start);
  const exact = positions.map((position) => sinusoid(position, DIM));
  const rounded = positions.map((position) => sinusoidInBfloat16(position, DIM));
  const options = { x: "channel", y: "position", quantity: "value", firstRow: start, height: 220, left: 72 };
  heatmap("exact-chart", exact, options);
  heatmap("rounded-chart", rounded, options);
  const errors = exact.flatMap((row, i) => row.map((value, j) => Math.abs(value - rounded[i][j])));
  fillSlots("precision-readout", {
    start: grouped(start),
    distinct: new Set(rounded.map(String)).size,
    error: fixed(Math.max(...errors), 6),
  });
}

function drawImage(state) {
  const [row, column] = cell(state.patch, SIDE, SIDE);
  const schemes = { flat: (i, j) => sinusoid(i * SIDE + j, IMAGE_DIM), grid: (i, j) => gridSinusoid(i, j, IMAGE_DIM) };
  const found = { row, column };
  for (const [name, encode] of Object.entries(schemes)) {
    const chosen = encode(row, column);
    const similarity = range(SIDE).map((i) => range(SIDE).map((j) => cosine(chosen, encode(i, j))));
    const lowest = Math.floor(10 * Math.min(...similarity.flat())) / 10;
    const options = { x: "column", y: "row", quantity: "cosine similarity", limits: [lowest, 1], cursor: "patch" };
    heatmap(`${name}-chart`, similarity, options);
    found[`${name}Beside`] = fixed(similarity[row][column ? column - 1 : 1], 6);
    found[`${name}Above`] = fixed(similarity[row ? row - 1 : 1][column], 6);
  }
  fillSlots("image-readout", found);
}

export function addLimits() {
  for (const draw of [drawPrecision, drawImage]) watch("limits", draw);
}
