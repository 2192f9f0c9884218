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

/** Blue below zero and orange above, in every picture. Without zero, the end nearest to it is pale. */
export function colorScale(low, high) {
  const table = themeTable();
  const neutral = clamp(0, low, high);
  const limit = Math.max(neutral - low, high - neutral);
  const rgb = (value) => table[Math.round(((clamp((value - neutral) / limit, -1, 1) + 1) / 2) * (STEPS - 1))];
  return { low, high, rgb, css: (value) => `rgb(${rgb(value)})` };
}

export function colorKey({ low, high, css }, quantity) {
  const stops = range(17).map((step) => css(low + ((high - low) * step) / 16));
  const bar = html("i", { class: "ramp", style: `background: linear-gradient(to right, ${stops})` });
  return html(
    "div",
    { class: "legend" },
    html("span", {}, quantity),
    html("span", {}, grouped(low), bar, grouped(high)),
  );
}

const bytes = (hex) => [1, 3, 5].map((start) => Number.parseInt(hex.slice(start, start + 2), 16));

function blend(stops, share) {
  const place = share * (stops.length - 1);
  const below = Math.min(Math.floor(place), stops.length - 2);
  return stops[below].map((byte, index) => Math.round(byte + (stops[below + 1][index] - byte) * (place - below)));
}
