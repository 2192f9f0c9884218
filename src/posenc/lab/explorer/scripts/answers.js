/** A text as a model's input, and the model's answers as a row of tiles. */

import { data } from "explorer/data.js";
import { byId, html, setText } from "explorer/dom.js";
import { argmax, range, sum } from "explorer/vectors.js";

const { lag, longest, trainedLength } = data;
const segmenter = new Intl.Segmenter();

/** Each distinct character takes the next id, so any script works. A short text is repeated. */
export function tokenize(text) {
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

const isRight = ({ ids, said }, place) => said[place] === ids[place - lag];

/** Such as "28 of 30", for the places from `from` up to `to`. */
export function tally(found, from, to) {
  return `${range(to - from, from).filter((place) => isRight(found, place)).length} of ${to - from}`;
}

/** The first `count` characters, with a mark on those from `marked` on. The tiles are kept, which is faster. */
export function drawTiles(id, found, count, marked) {
  const { ids, alphabet, said } = found;
  const host = byId(id);
  while (host.children.length < count) host.append(html("span", { role: "img" }, html("bdi"), html("bdi")));
  const shown = (symbol) => (alphabet[symbol] ?? "?").trim(); // the style sheet draws a space, which few fonts can
  const spoken = (symbol) => shown(symbol) || "space";
  for (const [place, tile] of [...host.children].entries()) {
    const isShown = place < Math.min(ids.length, count);
    const isAsked = isShown && place >= lag && place < said.length;
    const outcome = isAsked ? (isRight(found, place) ? "right" : "wrong") : "blank";
    tile.hidden = !isShown;
    tile.className = `${outcome} ${place < marked ? "" : "marked"}`;
    setText(tile.firstChild, shown(ids[place]));
    setText(tile.lastChild, isAsked ? shown(said[place]) : "·");
    const answer = isAsked ? `answered ${spoken(said[place])}, ${outcome}` : "no answer";
    tile.ariaLabel = `${place}: ${spoken(ids[place])}, ${answer}`;
  }
  byId(`${id}-marked`).hidden = count <= marked;
}

/** The head that gives the wanted character the most weight within the trained length. */
export function bestHead(attention) {
  const onTarget = (weights) => sum(weights.slice(lag, trainedLength).map((row) => row.at(-1 - lag)));
  return argmax(attention.map(onTarget));
}
