/** When to draw. What is on the screen is drawn at once, and the rest when the reader pauses. */

const PAUSE = 150; // milliseconds

const sections = new Map(); // from each function that draws to the element that it draws in
const stale = new Set();
const visible = new Set();
let timer;

const observer = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (isIntersecting) visible.add(target);
    else visible.delete(target);
  }
  refresh([]);
});

export function addView(section, draw) {
  sections.set(draw, section);
  observer.observe(section);
  draw();
}

export function refresh(views = sections.keys()) {
  for (const draw of views) stale.add(draw);
  for (const draw of stale) if (visible.has(sections.get(draw))) drawNow(draw);
  drawLater(PAUSE);
}

/** For a jump, which needs every section at its true height. */
export function refreshAll() {
  for (const draw of sections.keys()) drawNow(draw);
}

function drawNow(draw) {
  stale.delete(draw);
  draw();
}

function drawLater(delay) {
  clearTimeout(timer);
  document.querySelector("main").ariaBusy = stale.size > 0;
  if (stale.size === 0) return;
  timer = setTimeout(() => {
    const [next] = stale;
    if (next) drawNow(next);
    drawLater(0);
  }, delay);
}
