import { addAttempts } from "explorer/attempts.js";
import { addBugs } from "explorer/bugs.js";
import { measureCharts } from "explorer/chart.js";
import { addClocks } from "explorer/clocks.js";
import { addLimits } from "explorer/limits.js";
import { addModels } from "explorer/models.js";
import { addOrder } from "explorer/order.js";
import { addReal } from "explorer/real.js";
import { addScores } from "explorer/scores.js";
import { followWidth, uncoverFocus } from "explorer/scrolling.js";
import { addSinusoid } from "explorer/sinusoid.js";
import { get, start } from "explorer/state.js";
import { refresh } from "explorer/views.js";

const root = document.documentElement;
const prefersDark = matchMedia("(prefers-color-scheme: dark)");

function applyTheme() {
  const theme = get("theme");
  const isDark = theme === "auto" ? prefersDark.matches : theme === "dark";
  root.dataset.theme = isDark ? "dark" : "light";
}

start(() => {
  applyTheme();
  measureCharts();
  const sections = [addOrder, addAttempts, addSinusoid, addClocks, addScores, addModels, addLimits, addReal, addBugs];
  for (const add of sections) add();
});

followWidth();
uncoverFocus();

function changeTheme() {
  applyTheme();
  refresh();
}

prefersDark.addEventListener("change", changeTheme);
document.getElementsByName("theme")[0].addEventListener("change", changeTheme);
addEventListener("hashchange", changeTheme);
