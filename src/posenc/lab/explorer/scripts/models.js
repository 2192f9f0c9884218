/** 6. The trained models, on the reader's text. */

import { bestHead, drawTiles, tally, tokenize } from "explorer/answers.js";
import { axes } from "explorer/chart.js";
import { data } from "explorer/data.js";
import { fill, html, percent } from "explorer/dom.js";
import { heatmap } from "explorer/heatmap.js";
import { AXES } from "explorer/scores.js";
import { set, watch } from "explorer/state.js";
import { run } from "explorer/transformer.js";
import { argmax } from "explorer/vectors.js";

const { lag, longest, trainedLength } = data;
const choices = [...document.getElementsByName("model")];
let latest = {};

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
  const { reach } = state;
  const found = answers(state.text, state.model, schemeOf(state));
  drawTiles("answers", found, reach, trainedLength);
  fill("text-message", found.message);

  const right = (from, to) => html("b", {}, tally(found, from, to));
  const parts = ["Right within the trained length: ", right(lag, Math.min(reach, trainedLength)), ". "];
  if (reach > found.said.length) parts.push(`Beyond it the model cannot run: its table has ${trainedLength} rows.`);
  else if (reach > trainedLength) parts.push("Beyond it: ", right(trainedLength, reach), ".");
  fill("answers-readout", found.ids.length ? parts : []);
}

function drawAttention(state) {
  const { reach } = state;
  const { attention } = answers(state.text, state.model, schemeOf(state));
  const head = state.head === "best" ? bestHead(attention) : Number(state.head);
  const weights = attention[head].slice(0, reach);
  const chart = heatmap(state, "attention-chart", weights, {
    ...AXES,
    quantity: "weight",
    limits: [0, 1],
    shape: [reach, reach],
    blank: weights.length < reach ? "masked, or not run" : "masked",
    reading: (text) => `Layer ${Math.floor(head / data.heads)}, head ${head % data.heads}. ${text}`,
  });
  if (reach > trainedLength) {
    const edge = trainedLength - 0.5;
    chart.level(edge);
    chart.draw("text", { class: "end", x: chart.across(reach - 0.5) - 4, y: chart.up(edge) - 6 }, "trained length");
  }
}

/** Each model has a lane of its own, since on one axis most would lie on each other. */
function drawAccuracy({ model, reach }) {
  const names = choices.map((choice) => choice.parentElement.textContent);
  const chart = axes("accuracy-chart", {
    x: { label: "position", domain: [0, longest] },
    y: { label: "", domain: [choices.length, 0], ticks: [] },
    left: 100,
  });
  chart.band(0, trainedLength);
  for (const [lane, { value }] of choices.entries()) {
    const height = (share) => lane + 0.92 - 0.78 * share;
    const curve = data.accuracy[value].map((share, index) => [index + lag, height(share)]);
    const floor = [curve.at(-1)[0], lag].map((position) => [position, height(0)]);
    const style = value === model ? "first" : "faint";
    chart.line([...curve, ...floor], `${style} wedge thin`);
    chart.line(curve, value === model ? style : `${style} thin`);
    const place = { x: chart.area.left - 6, y: chart.up(lane + 0.5) + 4 };
    chart.draw("text", { class: value === model ? "end strong" : "end", ...place }, names[lane]);
  }
  chart.rule(reach - 1);
  chart.legend({ "share right, from 0 to 100%": "wedge first", trained: "band", "your last position": "rule" });
  const shares = choices.map(({ value }) => data.accuracy[value][reach - 1 - lag]);
  const said = shares.map((share, lane) => `${names[lane]} ${share === undefined ? "cannot run" : percent(share)}`);
  fill("accuracy-reading", `At position ${reach - 1}: ${said.join(", ")}.`);
}

function showNote(state) {
  const wanted = schemeOf(state) === state.model ? state.model : "swapped";
  for (const note of document.querySelectorAll("[data-model]")) note.hidden = note.dataset.model !== wanted;
}

export function addModels() {
  for (const choice of choices) choice.addEventListener("input", () => set("swap", "own"));
  for (const draw of [drawAnswers, drawAttention, drawAccuracy, showNote]) watch("trained", draw);
}
