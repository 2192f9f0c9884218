import { addAttempts } from "explorer/attempts.js";
import { addClocks } from "explorer/clocks.js";
import { addLimits } from "explorer/limits.js";
import { addModels } from "explorer/models.js";
import { addOrder } from "explorer/order.js";
import { addScores } from "explorer/scores.js";
import { addSinusoid } from "explorer/sinusoid.js";
import { redraw, start, watch } from "explorer/state.js";

const root = document.documentElement;
const prefersDark = matchMedia("(prefers-color-scheme: dark)");

function applyTheme({ theme }) {
  const isDark = theme === "auto" ? prefersDark.matches : theme === "dark";
  root.dataset.theme = isDark ? "dark" : "light";
}

start(() => {
  watch(applyTheme);
  for (const add of [addOrder, addAttempts, addSinusoid, addClocks, addScores, addModels, addLimits]) add();
});

let width = document.forms[0].clientWidth;
addEventListener("resize", () => {
  if (width === document.forms[0].clientWidth) return; // a phone's address bar changes only the height
  width = document.forms[0].clientWidth;
  redraw();
});
prefersDark.addEventListener("change", redraw);
document.getElementsByName("theme")[0].addEventListener("change", redraw);
