/** 1. Attention cannot see order. */

import { attend } from "explorer/attention.js";
import { card } from "explorer/cards.js";
import { colorKey, colorScale } from "explorer/colors.js";
import { byId, fill, fixed, html } from "explorer/dom.js";
import { sinusoid } from "explorer/encodings.js";
import { embedding, read } from "explorer/sentence.js";
import { get, set, watch } from "explorer/state.js";
import { add, distance, range } from "explorer/vectors.js";

const DIM = 8;
const [sentenceInput] = document.getElementsByName("sentence");

/** The typed index of the word at each place. What is no permutation stands for the typed order. */
function permutation(text, count) {
  const order = text.split(",").map(Number);
  const isWhole = order.length === count && range(count).every((index) => order.includes(index));
  return isWhole ? order : range(count);
}

/** Equal words cannot be told apart, so the second "the" of one order is the second "the" of the other. */
function placeOf(index, words, reordered) {
  const earlier = words.slice(0, index).filter((word) => word === words[index]).length;
  return range(words.length).filter((place) => reordered[place] === words[index])[earlier];
}

function reorder(order) {
  set("picked", "");
  set("order", order);
}

function contextVectors(words, hasPositions, causal) {
  const embeddings = words.map((word) => embedding(word, DIM));
  const inputs = hasPositions ? embeddings.map((x, position) => add(x, sinusoid(position, DIM))) : embeddings;
  return attend(inputs, inputs, inputs, { causal }).vectors;
}

function drawWords(state) {
  const { words, message } = read(state.sentence);
  const order = permutation(state.order, words.length);
  const picked = state.picked === "" ? -1 : Number(state.picked);
  const focused = [...byId("words").children].indexOf(document.activeElement);
  const buttons = order.map((index, place) => {
    const button = html("button", { type: "button", "aria-pressed": place === picked }, html("bdi", {}, words[index]));
    button.onclick = () => {
      if (!(picked in order)) return set("picked", place);
      reorder(order.with(place, order[picked]).with(picked, index));
    };
    return button;
  });
  fill("sentence-message", message);
  fill("words", buttons);
  byId("words").dir = sentenceInput.matches(":dir(rtl)") ? "rtl" : "ltr";
  buttons[focused]?.focus({ preventScroll: true });
}

function strip(vector, colors) {
  const stops = vector.map((value, channel) => `${colors.css(value)} 0 ${(100 * (channel + 1)) / DIM}%`);
  return html("td", {}, html("div", { class: "strip", style: `background: linear-gradient(90deg, ${stops})` }));
}

function drawVectors(state) {
  const { words } = read(state.sentence);
  const order = permutation(state.order, words.length);
  const reordered = order.map((index) => words[index]);
  const colors = colorScale(-2, 2);
  const shown = [];

  for (const [id, hasPositions] of Object.entries({ without: false, with: true })) {
    const before = contextVectors(words, hasPositions, state.causal);
    const inNewOrder = contextVectors(reordered, hasPositions, state.causal);
    const after = words.map((_, index) => inNewOrder[placeOf(index, words, reordered)]);
    const rows = words.map((word, index) => {
      const length = distance(before[index], after[index]);
      const number = html("td", { class: length < 1e-9 ? "still" : "moved" }, fixed(length, 3));
      const name = html("th", { scope: "row" }, html("bdi", {}, word));
      return html("tr", {}, name, strip(before[index], colors), strip(after[index], colors), number);
    });
    const cards = words.map((word, index) => card(word, "", { "as typed": before[index], reordered: after[index] }));
    fill(`${id}-positions`, rows);
    fill(`${id}-numbers`, cards);
    shown.push(...before, ...after);
  }
  fill("order-key", colorKey(colors, "value of each of 8 channels", shown));
  fill("order-verdict", verdict(words, reordered, state.causal));
}

function verdict(words, reordered, causal) {
  if (words.length < 2) return "";
  if (words.every((word, place) => word === reordered[place])) return "The order is as you typed it, so nothing moves.";
  if (causal) return "Vectors move even without positions, because the mask changes which words each one can see.";
  return "Without positions, no vector moves. With them, the two orders are different sentences.";
}

function shuffled(order) {
  const keys = order.map(() => Math.random());
  const other = order.toSorted((a, b) => keys[a] - keys[b]);
  return order.length > 1 && String(other) === String(order) ? shuffled(order) : other;
}

export function addOrder() {
  const current = () => permutation(get("order"), read(get("sentence")).words.length);
  byId("reverse").onclick = () => reorder(current().reverse());
  byId("shuffle").onclick = () => reorder(shuffled(current()));
  byId("restore").onclick = () => reorder("");
  sentenceInput.addEventListener("input", () => reorder(""));
  for (const draw of [drawWords, drawVectors]) watch("problem", draw);
}
