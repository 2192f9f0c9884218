/** Axes and lines. A chart is drawn at its real size in pixels, so its text is as legible on a phone. */

import { byId, grouped, html, svg } from "explorer/dom.js";
import { range } from "explorer/vectors.js";

const MARGIN = { top: 10, right: 14, bottom: 42, left: 54 };
const widths = new Map();

/** All at once, since to measure while drawing would lay the page out again for each chart. */
export function measureCharts() {
  const narrowest = 200; // a hidden frame has no width
  for (const host of document.querySelectorAll(".chart")) widths.set(host, Math.max(host.clientWidth, narrowest));
}

/**
 * Replace the content of `id` with empty axes. An axis is `{ label, domain: [from, to] }`, and may have `ticks`, a
 * `format` for them, or `whole` to keep them at integers. The plotting area is square, or as low as `height`.
 */
export function axes(id, { x, y, height, left = MARGIN.left }) {
  const host = byId(id);
  const width = widths.get(host);
  const area = { left, top: MARGIN.top, width: width - left - MARGIN.right };
  area.height = Math.min(height ?? Infinity, area.width);
  const bottom = area.top + area.height;
  const across = scale(x.domain, area.left, area.left + area.width);
  const up = scale(y.domain, bottom, area.top);

  const picture = svg("svg", { width, height: bottom + MARGIN.bottom, "aria-hidden": true });
  const draw = (tag, attributes, ...children) => picture.appendChild(svg(tag, attributes, ...children));
  for (const [value, label] of ticks(x, area.width / 70)) {
    draw("line", { class: "tick", x1: across(value), x2: across(value), y1: bottom, y2: bottom + 4 });
    draw("text", { class: "middle", x: across(value), y: bottom + 18 }, label);
  }
  for (const [value, label] of ticks(y, area.height / 45)) {
    draw("line", { class: "tick", x1: left - 4, x2: left, y1: up(value), y2: up(value) });
    draw("line", { class: "grid", x1: left, x2: left + area.width, y1: up(value), y2: up(value) });
    draw("text", { class: "end", x: left - 7, y: up(value) + 4 }, label);
  }
  draw("path", { class: "tick", d: `M${left},${area.top}V${bottom}h${area.width}` });
  draw("text", { class: "middle", x: left + area.width / 2, y: bottom + 36 }, x.label);
  draw("text", { class: "middle", transform: `translate(11 ${area.top + area.height / 2}) rotate(-90)` }, y.label);
  host.replaceChildren(picture);

  const line = (points, style) =>
    draw("polyline", { class: `line ${style}`, points: points.map(([a, b]) => `${across(a)},${up(b)}`).join(" ") });
  return {
    host,
    area,
    across,
    up,
    draw,
    line,
    dot: (a, b, style, r = 4) => draw("circle", { class: `dot ${style}`, cx: across(a), cy: up(b), r }),
    rule: (at) =>
      line(
        y.domain.map((end) => [at, end]),
        "rule",
      ),
    level: (at) =>
      line(
        x.domain.map((end) => [end, at]),
        "rule",
      ),
    band: (from, to) =>
      draw("rect", {
        class: "band",
        x: across(from),
        y: area.top,
        width: across(to) - across(from),
        height: area.height,
      }),
    legend: (entries) => host.append(legend(entries)),
  };
}

/** `entries` maps each label to the classes of its mark. */
export function legend(entries) {
  const items = Object.entries(entries).map(([label, style]) =>
    html("span", {}, svg("svg", { width: 24, height: 14 }, swatch(style)), label),
  );
  return html("div", { class: "legend" }, items);
}

function swatch(style) {
  if (style.includes("dot")) return svg("circle", { class: style, cx: 12, cy: 7, r: style.includes("hollow") ? 6 : 4 });
  if (/bar|band|wedge/.test(style)) return svg("rect", { class: style, x: 6, y: 1, width: 12, height: 12 });
  return svg("path", { class: `line ${style}`, d: "M1,7h22" });
}

function scale([from, to], start, end) {
  return (value) => start + ((value - from) / (to - from)) * (end - start);
}

function ticks({ domain, whole, format = grouped, ticks: given }, room) {
  const [low, high] = [Math.min(...domain), Math.max(...domain)];
  const least = Math.max((high - low) / Math.max(room, 2), whole ? 1 : 0);
  const power = 10 ** Math.floor(Math.log10(least));
  const multiples = (step) => {
    const first = Math.ceil(low / step);
    return range(Math.floor(high / step + 1e-9) - first + 1, first).map((index) => index * step);
  };
  const steps = [0.2, 0.5, 1, 2, 5, 10].map((digit) => digit * power).filter((step) => !whole || step >= 1);
  const roomy = steps.find((step) => step >= least);
  const round = multiples(steps.findLast((step) => step <= roomy && multiples(step).length > 1) ?? roomy);
  return (given ?? round).map((value) => [value || 0, format(value || 0)]); // never −0
}
