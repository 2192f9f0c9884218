/** A matrix as a picture, with a cursor that follows the pointer or the arrow keys. */

import { axes } from "explorer/chart.js";
import { colorKey, colorScale } from "explorer/colors.js";
import { html } from "explorer/dom.js";
import { get, set } from "explorer/state.js";
import { clamp } from "explorer/vectors.js";

const MOVES = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

/** The `[row, column]` that a cursor's text names, kept inside the matrix. */
export function cell(text, rows, columns) {
  const parts = text.split(",");
  return [rows, columns].map((count, axis) => clamp(Number.parseInt(parts[axis], 10) || 0, 0, count - 1));
}

/**
 * Row 0 is at the top, and labelled `firstRow`. A short or missing row leaves its cells blank.
 * `cursor` names the hidden control that holds the cursor.
 */
export function heatmap(id, values, options) {
  const { x, y, quantity, limits = [-1, 1], height, left, cursor, firstRow = 0, firstColumn = 0 } = options;
  const [rows, columns] = options.shape ?? [values.length, values[0].length];
  const chart = axes(id, {
    x: { label: x, domain: [firstColumn - 0.5, firstColumn + columns - 0.5], whole: true },
    y: { label: y, domain: [firstRow + rows - 0.5, firstRow - 0.5], whole: true },
    height,
    left,
  });
  const colors = colorScale(...limits);
  chart.host.prepend(canvas(values, rows, columns, colors, chart.area));
  chart.host.append(colorKey(colors, quantity));
  chart.host.classList.add("heatmap");
  if (cursor) addCursor(chart, cursor, rows, columns);
  return chart;
}

function canvas(values, rows, columns, colors, area) {
  const image = new ImageData(columns, rows);
  for (const [i, row] of values.entries()) {
    for (let j = 0; j < row.length; j++) {
      const [rgb, start] = [colors.rgb(row[j]), 4 * (i * columns + j)];
      for (let part = 0; part < 3; part++) image.data[start + part] = rgb[part];
      image.data[start + 3] = 255;
    }
  }
  const style = Object.entries(area).map(([side, pixels]) => `${side}: ${pixels}px`);
  const element = html("canvas", { width: columns, height: rows, style: style.join("; ") });
  element.getContext("2d").putImageData(image, 0, 0);
  return element;
}

function addCursor({ host, area, draw }, name, rows, columns) {
  const [row, column] = cell(get(name), rows, columns);
  const [width, height] = [area.width / columns, area.height / rows];
  const [x, y] = [area.left + column * width, area.top + row * height];
  for (const style of ["halo", "cursor"]) {
    draw("rect", { class: style, x: x - 2, y: y - 2, width: width + 4, height: height + 4, rx: 2 });
  }

  const point = (event) => {
    const box = host.getBoundingClientRect();
    const i = Math.floor((event.clientY - box.top - area.top) / height);
    const j = Math.floor((event.clientX - box.left - area.left) / width);
    if (i >= 0 && i < rows && j >= 0 && j < columns) set(name, [i, j]);
  };
  host.onpointermove = point;
  host.onpointerdown = point;
  host.onkeydown = (event) => {
    const move = MOVES[event.key];
    if (!move || event.altKey || event.metaKey) return;
    event.preventDefault();
    const step = event.shiftKey ? 10 : 1;
    set(name, [clamp(row + step * move[0], 0, rows - 1), clamp(column + step * move[1], 0, columns - 1)]);
  };
}
