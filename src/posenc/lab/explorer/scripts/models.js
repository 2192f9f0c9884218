/** 6. The trained models, on the reader's text. */

import { axes } from "explorer/chart.js";
import { data } from "explorer/data.js";
import { fill, fixed, html, percent, setText } from "explorer/dom.js";
import { cell, heatmap } from "explorer/heatmap.js";
import { set, watch } from "explorer/state.js";
import { run } from "explorer/transformer.js";
import { argmax, range, sum } from "explorer/vectors.js";

const { lag, longest, trainedLength } = data;
const segmenter = new Intl.Segmenter();
const tiles = range(longest).map(() => html("span", { role: "img" }, html("bdi"), html("bdi")));
let latest = {};

/** Each distinct character takes the next id, so any script works. A short text is repeated. */
function tokenize(text) {
  const typed = [];
  const alphabet = [];
  let message = "";
  for (const { segment } of segmenter.segment(text)) {
    const isNew = !alphabet.includes(segment);
    if (typed.length === longest || (isNew && alphabet.length === data.symbols)) {
      message = `The models take ${longest} characters, of ${data.symbols} kinds, so they read only your first ${typed.length}.`;
      break;
    }
    if (isNew) alphabet.push(segment);
    typed.push(segment);
  }
  if (typed.length === 0) return { ids: [], alphabet, message: "Type something for the model to read." };
  return { ids: range(longest).map((place) => alphabet.indexOf(typed[place % typed.length])), alphabet, message };
}

/** The models are causal, so one pass at the longest length serves every shorter one. */
function answers(text, model, scheme) {
  const key = JSON.stringify([text, model, scheme]);
  if (latest.key !== key) {
    const tokens = tokenize(text);
    const { logits, attention } = run(
      model,
      tokens.ids.slice(0, scheme === "learned" ? trainedLength : longest),
      scheme,
    );
    latest = { key, ...tokens, attention, said: logits.map(argmax) };
  }
  return latest;
}

const schemeOf = (state) => (state.swap === "own" ? state.model : state.swap);

function drawAnswers(state) {
  const { ids, alphabet, message, said } = answers(state.text, state.model, schemeOf(state));
  const shown = (id) => (alphabet[id] ?? "?").replace(/^\s$/, "␣");
  const isRight = (place) => said[place] === ids[place - lag];
  for (const [place, tile] of tiles.entries()) {
    const isShown = place < Math.min(ids.length, state.reach);
    const isAsked = isShown && place >= lag && place < said.length;
    const outcome = isAsked ? (isRight(place) ? "right" : "wrong") : "blank";
    tile.hidden = !isShown;
    tile.className = `${outcome} ${place < trainedLength ? "" : "beyond"}`;
    setText(tile.firstChild, shown(ids[place]));
    setText(tile.lastChild, isAsked ? shown(said[place]) : "·");
    const answer = isAsked ? `answered ${shown(said[place])}, ${outcome}` : "no answer";
    tile.ariaLabel = `${place}: ${shown(ids[place])}, ${answer}`;
  }
  fill("text-message", message);

  const tally = (from, to) => html("b", {}, `${range(to - from, from).filter(isRight).length} of ${to - from}`);
  const parts = ["Right within the trained length: ", tally(lag, Math.min(state.reach, trainedLength)), ". "];
  if (state.reach > said.length) parts.push(`Beyond it the model cannot run: its table has ${trainedLength} rows.`);
  else if (state.reach > trainedLength) parts.push("Beyond it: ", tally(trainedLength, state.reach), ".");
  fill("answers-readout", ids.length ? parts : []);
}

/** The head that gives the wanted character the most weight within the trained length. */
function bestHead(attention) {
  const onTarget = (weights) => sum(weights.slice(lag, trainedLength).map((row) => row.at(-1 - lag)));
  return argmax(attention.map(onTarget));
}

function drawAttention(state) {
  const { reach } = state;
  const { attention } = answers(state.text, state.model, schemeOf(state));
  const head = state.head === "best" ? bestHead(attention) : Number(state.head);
  const weights = attention[head].slice(0, reach);
  const chart = heatmap("attention-chart", weights, {
    x: "key position",
    y: "query position",
    quantity: "attention weight",
    limits: [0, 1],
    shape: [reach, reach],
    cursor: "attentionCell",
  });
  if (reach > trainedLength) {
    chart.line(
      [-0.5, reach - 0.5].map((key) => [key, trainedLength - 0.5]),
      "rule",
    );
    chart.draw(
      "text",
      { class: "end", x: chart.across(reach - 0.5) - 4, y: chart.up(trainedLength - 0.5) - 6 },
      "trained length",
    );
  }
  const [query, key] = cell(state.attentionCell, reach, reach);
  const weight = weights[query]?.[key];
  const name = `Layer ${Math.floor(head / data.heads)}, head ${head % data.heads}`;
  const found = weight === undefined ? `does not see key ${key}` : `gives key ${key} a weight of ${fixed(weight, 3)}`;
  const hasRun = query < weights.length;
  fill(
    "attention-readout",
    hasRun ? `${name}: query ${query} ${found}.` : `The model did not run at position ${query}.`,
  );
}

function drawAccuracy({ model, reach }) {
  const chart = axes("accuracy-chart", {
    x: { label: "position", domain: [0, longest] },
    y: { label: "right answers on random text", domain: [0, 1.02], format: percent },
  });
  const curve = (scheme) => data.accuracy[scheme].map((share, index) => [index + lag, share]);
  const { area } = chart;
  chart.draw("rect", {
    class: "band",
    x: area.left,
    y: area.top,
    width: chart.across(trainedLength) - area.left,
    height: area.height,
  });
  chart.draw("text", { class: "middle", x: chart.across(trainedLength / 2), y: chart.up(0.03) }, "trained");
  for (const scheme of Object.keys(data.accuracy)) chart.line(curve(scheme), "faint");
  chart.line(curve(model), "first");
  chart.rule(reach);
  chart.legend({ "this model": "first", "the others": "faint", "your length": "rule" });
}

function showNote(state) {
  const wanted = schemeOf(state) === state.model ? state.model : "swapped";
  for (const note of document.querySelectorAll("[data-model]")) note.hidden = note.dataset.model !== wanted;
}

export function addModels() {
  fill("answers", tiles);
  for (const choice of document.getElementsByName("model")) choice.addEventListener("input", () => set("swap", "own"));
  for (const draw of [drawAnswers, drawAttention, drawAccuracy, showNote]) watch("trained", draw);
}
