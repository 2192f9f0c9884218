/** A matrix as a picture, with a colour key, a cursor, and the number under the cursor in words. */

import { axes } from "explorer/chart.js";
import { colorKey, colorScale } from "explorer/colors.js";
import { addCursor, chosen } from "explorer/cursor.js";
import { byId, fixed, grouped, html, setText } from "explorer/dom.js";

/** What row or column `index` stands for. */
export const labelAt = ({ first = 0, step = 1, names }, index) => names?.[index] ?? first + step * index;

/** The axis of a chart for `count` cells. Cells that have `names` are at even steps, whatever those are. */
export function cellAxis({ label, first = 0, step = 1, names }, count) {
  const domain = [first - step / 2, first + step * (count - 0.5)];
  const format = names ? (index) => `${names[index]}` : grouped;
  const note = names ? " (a selection)" : step > 1 ? ` (in steps of ${grouped(step)})` : "";
  return { label: label + note, domain, whole: true, format };
}

/**
 * Row 0 is at the top. `x` and `y` are as `cellAxis` takes them. A short or missing row leaves cells of `shape` empty,
 * and `blank` says why. `reading` may reword what is said of the chosen cell.
 */
export function heatmap(state, id, values, options) {
  const { x, y, quantity, limits = [-1, 1], height, left, blank = "masked" } = options;
  const { format = (value) => fixed(value, 6), reading = (text) => text } = options;
  const shape = options.shape ?? [values.length, values[0].length];
  const [rows, columns] = shape;
  const down = cellAxis(y, rows);
  const chart = axes(id, { x: cellAxis(x, columns), y: { ...down, domain: down.domain.toReversed() }, height, left });
  const colors = colorScale(...limits);
  const key = colorKey(colors, quantity, values);
  if (values.length < rows || values[0].length < columns) {
    key.append(html("span", {}, html("i", { class: "ramp blank" }), blank));
  }
  chart.host.prepend(canvas(values, rows, columns, colors, chart.area));
  chart.host.append(key);
  chart.host.classList.add("heatmap");

  const [row, column] = chosen(state, id, shape);
  addCursor(chart, [row, column], shape);
  const value = values[row]?.[column];
  const where = `${y.label} ${grouped(labelAt(y, row))}, ${x.label} ${grouped(labelAt(x, column))}`;
  const text = `At ${where}: ${value === undefined ? blank : `${quantity} ${format(value)}`}.`;
  setText(byId(`${id}-reading`), reading(text));
  return { ...chart, row, column };
}

/** The similarity of each patch to the chosen one. That to itself is 1, so the reading is of its neighbours. */
export function patchMap(state, id, similarity, options) {
  const { x, y, format = (value) => fixed(value, 6) } = options;
  const [row, column] = chosen(state, id, [similarity.length, similarity[0].length]);
  const next = (index, count) => (index ? index - 1 : Math.min(1, count - 1));
  const beside = similarity[row][next(column, similarity[0].length)];
  const above = similarity[next(row, similarity.length)][column];
  const patch = `row ${labelAt(y, row)}, column ${labelAt(x, column)}`;
  const near = x.step > 1 || y.step > 1 ? "the next shown" : "the next";
  const reading = () =>
    `The patch at ${patch} has a similarity of ${format(beside)} to ${near} in its row, and ${format(above)} to ${near} in its column.`;
  heatmap(state, id, similarity, { ...options, quantity: "cosine similarity", reading });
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
