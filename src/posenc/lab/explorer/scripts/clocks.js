/** 4. Each pair as a clock hand, an offset as a rotation, and similarity against distance. */

import { axes, legend } from "explorer/chart.js";
import { fill, fillSlots, fixed, html, svg } from "explorer/dom.js";
import { frequency, sinusoid } from "explorer/encodings.js";
import { watch } from "explorer/state.js";
import { cosine, range } from "explorer/vectors.js";

const DIM = 16;
const CLOCKS = 6;
const FURTHEST = 100;
const WIDTHS = { 2: "faint thin", 16: "second dashed", 512: "first" };

/** The sine points right and the cosine up, so a growing angle goes clockwise from twelve. */
const tip = (angle, radius) => [radius * Math.sin(angle), -radius * Math.cos(angle)];

function clock(pair, position, offset, isChosen) {
  const speed = frequency(pair, DIM);
  const [from, to] = [position * speed, (position + offset) * speed];
  const isLong = (to - from) % (2 * Math.PI) > Math.PI;
  const face = svg(
    "svg",
    { viewBox: "-50 -50 100 100", "aria-hidden": true },
    svg("circle", { class: "face", r: 46 }),
    svg("path", { class: "grid", d: "M-46,0H46M0,-46V46" }),
    svg("path", { class: "wedge second", d: `M0,0L${tip(from, 26)}A26,26 0 ${Number(isLong)} 1 ${tip(to, 26)}Z` }),
    svg("path", { class: "line second dashed", d: `M0,0L${tip(to, 46)}` }),
    svg("path", { class: "line first", d: `M0,0L${tip(from, 46)}` }),
  );
  const caption = [html("b", {}, `pair ${pair}`), html("small", {}, `ω = ${speed.toPrecision(2)}`)];
  return html("div", { class: isChosen ? "clock chosen" : "clock" }, face, caption);
}

function drawClocks({ position, offset, pair }) {
  fill(
    "clock-faces",
    range(CLOCKS).map((index) => clock(index, position, offset, index === pair)),
  );
  const hands = { [`p = ${position}`]: "first", [`p + k = ${position + offset}`]: "second dashed" };
  fill("clock-key", legend({ ...hands, "the turn ωk": "wedge second" }));
  const [before, turn, after] = [position, offset, position + offset].map((at) => sinusoid(at, DIM).slice(2 * pair));
  const numbers = {
    sinBefore: before[0],
    cosBefore: before[1],
    sin: turn[0],
    minusSin: -turn[0],
    cos: turn[1],
    sinAfter: after[0],
    cosAfter: after[1],
  };
  fillSlots("rotation", Object.fromEntries(Object.entries(numbers).map(([name, value]) => [name, fixed(value, 3)])));
}

function drawSimilarity({ position, offset }) {
  const chart = axes("similarity-chart", {
    x: { label: `distance from position ${position}`, domain: [0, FURTHEST] },
    y: { label: "cosine similarity", domain: [-1, 1] },
    height: 200,
  });
  chart.rule(offset);
  for (const [width, style] of Object.entries(WIDTHS)) {
    const here = sinusoid(position, Number(width));
    const points = range(FURTHEST + 1).map((k) => [k, cosine(here, sinusoid(position + k, Number(width)))]);
    chart.line(points, style);
    chart.dot(...points[offset], style.split(" ")[0]);
  }
  const widths = Object.entries(WIDTHS).map(([width, style]) => [`width ${width}`, style]);
  chart.legend({ ...Object.fromEntries(widths), "your offset": "rule" });
}

export function addClocks() {
  for (const draw of [drawClocks, drawSimilarity]) watch("clocks", draw);
}
