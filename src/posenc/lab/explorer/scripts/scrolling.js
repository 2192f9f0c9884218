/** Keeping what the reader is at on the screen. */

import { measureCharts } from "explorer/chart.js";
import { refreshAll } from "explorer/views.js";

const form = document.forms[0];
const blocks = [...document.querySelectorAll("header, section > *, footer")];

/** Redraw at each new width, with the same part of the page at the top. */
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

/** A browser does not scroll to what it thinks is in view, even if a figure's controls lie over it. */
export function uncoverFocus() {
  addEventListener("focusin", ({ target }) => {
    const controls = target.closest("figure")?.querySelector(".controls");
    if (!controls || controls.contains(target) || !target.matches(":focus-visible")) return;
    requestAnimationFrame(() => {
      const covered = controls.getBoundingClientRect().bottom - target.getBoundingClientRect().top;
      if (covered > 0) scrollBy(0, -covered);
    });
  });
}

function topOfScreen() {
  const block = blocks.find((each) => each.getBoundingClientRect().bottom > 0) ?? blocks[0];
  const { top, height } = block.getBoundingClientRect();
  return { block, share: -top / height || 0 };
}
