/** Colour scales, from the stops that the style sheet gives for the current theme. */

import { grouped, html } from "explorer/dom.js";
import { clamp, range } from "explorer/vectors.js";

const STEPS = 255;

const tables = new Map();

function themeTable() {
  const root = document.documentElement;
  if (!tables.has(root.dataset.theme)) {
    const stops = getComputedStyle(root)
      .getPropertyValue("--scale")
      .match(/#\w{6}/g)
      .map(bytes);
    tables.set(
      root.dataset.theme,
      range(STEPS).map((step) => blend(stops, step / (STEPS - 1))),
    );
  }
  return tables.get(root.dataset.theme);
}

/** The higher a value, the more it stands out from the page, in every picture. */
export function colorScale(low, high) {
  const table = themeTable();
  const rgb = (value) => table[Math.round(clamp((value - low) / (high - low || 1), 0, 1) * (STEPS - 1))];
  return { low, high, rgb, css: (value) => `rgb(${rgb(value)})` };
}

/** An end of the key says so if any value of `rows` lies beyond it. */
export function colorKey({ low, high, css }, quantity, rows) {
  const stops = range(17).map((step) => css(low + ((high - low) * step) / 16));
  const bar = html("i", { class: "ramp", style: `background: linear-gradient(to right, ${stops})` });
  const has = (test) => rows.some((row) => row.some(test));
  const lowest = grouped(low) + (has((value) => value < low - 1e-9) ? " or less" : "");
  const highest = grouped(high) + (has((value) => value > high + 1e-9) ? " or more" : "");
  return html("div", { class: "legend" }, html("span", {}, quantity), html("span", {}, lowest, bar, highest));
}

const bytes = (hex) => [1, 3, 5].map((start) => Number.parseInt(hex.slice(start, start + 2), 16));

function blend(stops, share) {
  const place = share * (stops.length - 1);
  const below = Math.min(Math.floor(place), stops.length - 2);
  return stops[below].map((byte, index) => Math.round(byte + (stops[below + 1][index] - byte) * (place - below)));
}
