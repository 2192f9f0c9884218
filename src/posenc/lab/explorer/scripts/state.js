/** The state is the values of the page's controls. Those that differ from their defaults are kept in the address. */

import { grouped } from "explorer/dom.js";
import { addView, refresh, refreshAll } from "explorer/views.js";

const form = document.forms[0];
const controls = [...form.elements].filter((control) => control.name);
const names = [...new Set(controls.map((control) => control.name))];
const defaults = new Map(names.map((name) => [name, text(name)]));
const readers = new Map(names.map((name) => [name, new Set()])); // the views that have read each value
let section = "";
let saving;

/** A slider with `data-values` picks from that list. */
function text(name) {
  const control = form.elements.namedItem(name);
  if (control.type === "checkbox") return String(control.checked);
  return control.dataset?.values?.split(" ")[control.value] ?? control.value;
}

export function get(name) {
  const control = form.elements.namedItem(name);
  if (control.type === "checkbox") return control.checked;
  return control.type === "range" ? Number(text(name)) : control.value;
}

export function set(name, value) {
  if (text(name) === String(value)) return;
  assign(name, String(value));
  changed(name);
}

/** Draw in a section now, and again whenever a value that `draw` read from its argument changes. */
export function watch(sectionId, draw) {
  const tracked = (_, name) => {
    readers.get(name).add(view);
    return get(name);
  };
  const view = () => draw(new Proxy({}, { get: tracked }));
  addView(document.getElementById(sectionId), view);
}

/** The browser clamps a slider, and ignores a choice that does not exist. */
function assign(name, value) {
  const control = form.elements.namedItem(name);
  if (control.type === "checkbox") control.checked = value === "true";
  else if (control.dataset?.values)
    control.value = control.dataset.values.split(" ").findLastIndex((x) => +x <= +value);
  else control.value = value;
  if (control.selectedIndex < 0) control.value = defaults.get(name);
  if (control.type !== "range") return;
  const shown = grouped(get(name));
  control.setAttribute("aria-valuetext", shown);
  control.parentElement.querySelector(".value").textContent = shown;
}

function changed(name) {
  refresh(readers.get(name));
  section = controls.find((control) => control.name === name).closest("section")?.id ?? section;
  clearTimeout(saving);
  saving = setTimeout(save, 150); // Safari limits how often the address may change
}

function save() {
  const edited = names.filter((name) => text(name) !== defaults.get(name));
  const parameters = new URLSearchParams(edited.map((name) => [name, text(name)]));
  if (section) parameters.set("at", section);
  history.replaceState(null, "", `#${parameters}`);
}

function load() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  for (const name of names) {
    assign(name, defaults.get(name));
    if (parameters.has(name)) assign(name, parameters.get(name));
  }
  section = parameters.get("at") ?? location.hash.slice(1);
}

/** `addViews` calls `watch`. */
export function start(addViews) {
  load();
  addViews();
  document.getElementById(section)?.scrollIntoView();

  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", ({ target }) => {
    if (target.type === "range") assign(target.name, text(target.name));
    changed(target.name);
  });
  addEventListener("hashchange", () => {
    const isLink = document.getElementById(location.hash.slice(1)) !== null;
    if (isLink) section = location.hash.slice(1);
    else load();
    save();
    refreshAll();
    document.getElementById(section)?.scrollIntoView();
  });
}
