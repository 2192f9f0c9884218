/** The chosen cell of a chart. A click, a tap, a drag or an arrow key moves it, and nothing else does. */

import { byId } from "explorer/dom.js";
import { set } from "explorer/state.js";
import { clamp } from "explorer/vectors.js";

const MOVES = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

/** The `[row, column]` that is chosen in the chart `id`, kept inside its matrix. */
export function chosen(state, id, shape) {
  const parts = state[byId(id).dataset.cursor].split(",");
  return shape.map((count, axis) => clamp(Number(parts[axis]) || 0, 0, count - 1));
}

export function addCursor({ host, area, draw }, [row, column], [rows, columns]) {
  const name = host.dataset.cursor;
  const [width, height] = [area.width / columns, area.height / rows];
  const outline = { width: Math.max(width, 6) + 4, height: Math.max(height, 6) + 4 };
  const x = area.left + (column + 0.5) * width - outline.width / 2;
  const y = area.top + (row + 0.5) * height - outline.height / 2;
  for (const style of ["halo", "cursor"]) draw("rect", { class: style, x, y, ...outline });

  host.onclick = (event) => {
    const box = host.getBoundingClientRect();
    const i = Math.floor((event.clientY - box.top - area.top) / height);
    const j = Math.floor((event.clientX - box.left - area.left) / width);
    if (i >= 0 && i < rows && j >= 0 && j < columns) set(name, [i, j]);
  };
  host.onpointermove = (event) => {
    if (event.buttons === 1 && event.pointerType === "mouse") host.onclick(event); // a finger that moves is scrolling
  };
  host.onkeydown = (event) => {
    const move = MOVES[event.key];
    if (!move || event.altKey || event.metaKey) return;
    event.preventDefault();
    const step = event.shiftKey ? 10 : 1;
    set(name, [clamp(row + step * move[0], 0, rows - 1), clamp(column + step * move[1], 0, columns - 1)]);
  };
}
