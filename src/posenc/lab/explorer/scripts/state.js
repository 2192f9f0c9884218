/** The state is the values of the page's controls. Those that differ from their defaults are kept in the address. */

import { byId, grouped } from "explorer/dom.js";
import { addView, refresh, refreshAll } from "explorer/views.js";

const form = document.forms[0];
const controls = [...form.elements].filter((control) => control.name);
const names = [...new Set(controls.map((control) => control.name))];
const defaults = new Map(names.map((name) => [name, text(name)]));
const readers = new Map(names.map((name) => [name, new Set()])); // the views that have read each value
let section = "";
let saving;
let visit; // marks the entries of the history among which Back and Forward keep the settings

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

/** Draw in an element now, and again whenever a value that `draw` read from its argument changes. */
export function watch(id, draw) {
  const tracked = (_, name) => {
    readers.get(name).add(view);
    return get(name);
  };
  const view = () => draw(new Proxy({}, { get: tracked }));
  addView(byId(id), view);
}

/** The browser clamps a slider, and ignores a choice that does not exist. */
function assign(name, value) {
  const control = form.elements.namedItem(name);
  if (control.type === "checkbox") control.checked = value === "true";
  else if (control.dataset?.values)
    control.value = control.dataset.values.split(" ").findLastIndex((x) => +x <= +value);
  else control.value = value;
  if (control.selectedIndex < 0 || control.validity?.patternMismatch) control.value = defaults.get(name);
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
  history.replaceState(visit, "", `#${parameters}`);
}

function load() {
  const isLink = byId(location.hash.slice(1)) !== null;
  const parameters = new URLSearchParams(isLink ? "" : location.hash.slice(1));
  section = isLink ? location.hash.slice(1) : (parameters.get("at") ?? "");
  parameters.delete("at");
  for (const name of names) {
    assign(name, defaults.get(name));
    if (parameters.has(name)) assign(name, parameters.get(name));
  }
  notify([...parameters].map(complaint).filter(Boolean));
  visit = history.state ?? Math.random();
  history.replaceState(visit, "");
}

/** What to tell the reader, if the page does not show this setting of the address. */
function complaint([name, value]) {
  const brief = (words) => (words.length > 40 ? `${words.slice(0, 40)}…` : words);
  if (!defaults.has(name)) return `There is no setting “${brief(name)}”.`;
  if (text(name) === value || get(name) === Number(value)) return "";
  return `The page has no ${name}=${brief(value)}, so it shows ${brief(text(name)) || "the default"}.`;
}

function notify(complaints) {
  const notice = byId("notice");
  notice.hidden = complaints.length === 0;
  notice.firstChild.textContent = ["Not all of the address could be followed.", ...complaints.slice(0, 8)].join(" ");
  notice.lastChild.onclick = () => notify([]);
}

/** Only a typed or pasted address replaces the settings. On a return, the browser scrolls to where the reader was. */
function navigate() {
  if (history.state === visit) {
    section = new URLSearchParams(location.hash.slice(1)).get("at") ?? "";
    return save();
  }
  const isNew = history.state === null;
  if (isNew && byId(location.hash.slice(1))) section = location.hash.slice(1);
  else load();
  save();
  refreshAll();
  if (isNew) byId(section)?.scrollIntoView();
}

/** `addViews` calls `watch`. */
export function start(addViews) {
  const isNew = history.state === null;
  load();
  addViews();
  if (isNew) byId(section)?.scrollIntoView();

  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", ({ target }) => {
    if (target.type === "range") assign(target.name, text(target.name));
    changed(target.name);
  });
  addEventListener("hashchange", navigate);
}
