/** Redrawing at a new width, with the same part of the page at the top of the screen. */

import { measureCharts } from "explorer/chart.js";
import { refreshAll } from "explorer/views.js";

const form = document.forms[0];
const blocks = [...document.querySelectorAll("header, section > *, footer")];

export function followWidth() {
  let width = form.clientWidth;
  let place = topOfScreen();
  addEventListener("scroll", () => {
    if (width === form.clientWidth) place = topOfScreen();
  });
  addEventListener("resize", () => {
    if (width === form.clientWidth) return; // a phone's address bar changes only the height
    width = form.clientWidth;
    measureCharts();
    refreshAll();
    const { top, height } = place.block.getBoundingClientRect();
    scrollBy(0, top + place.share * height);
  });
}

function topOfScreen() {
  const block = blocks.find((each) => each.getBoundingClientRect().bottom > 0) ?? blocks[0];
  const { top, height } = block.getBoundingClientRect();
  return { block, share: -top / height || 0 };
}
