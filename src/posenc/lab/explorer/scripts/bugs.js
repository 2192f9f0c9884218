/** 9. Three common bugs, each switched on in a model that was trained without it. */

import { bestHead, drawTiles, tally, tokenize } from "explorer/answers.js";
import { data } from "explorer/data.js";
import { fillSlots } from "explorer/dom.js";
import { rotate } from "explorer/encodings.js";
import { heatmap } from "explorer/heatmap.js";
import { AXES, LIMITS, repeatedWordScores } from "explorer/scores.js";
import { set, watch } from "explorer/state.js";
import { run } from "explorer/transformer.js";
import { argmax } from "explorer/vectors.js";

const TEXT = "the lion kills a tiger at night.";
const PROMPT = 16;
const NAMES = { sinusoidal: "sinusoid", rotary: "RoPE" };

/** `change` is what the faulty line does, in the terms of `run`. The other two say what the pictures show. */
const BUGS = {
  batch: {
    model: "sinusoidal",
    change: { place: () => 0 },
    sound: "The characters have the positions 0, 1, 2 and so on, so a head can find the one two places back.",
    faulty:
      "This text is the first of its batch, so every character has position 0. Equal words now get equal scores, wherever they stand.",
  },
  layout: {
    model: "rotary",
    change: { turn: (vector, position) => rotate(vector, position, (channel) => Math.floor(channel / 2)) },
    sound: "Each diagonal of the scores has one colour, since only distance counts.",
    faulty:
      "A diagonal no longer has one colour: the same distance scores differently at each place, and this model never learned to read that.",
  },
  cache: {
    model: "rotary",
    change: { place: (index) => (index < PROMPT ? index : 0) },
    sound: `After the prompt of ${PROMPT}, the positions go on: ${PROMPT}, ${PROMPT + 1}, ${PROMPT + 2}, …`,
    faulty: `The prompt of ${PROMPT} is read rightly. After it the positions are all 0, so the model looks in the wrong place.`,
  },
};

/** The models are causal, so one pass gives what a cache would give in many. */
export function outcome(bug, isOn) {
  const { model, change } = BUGS[bug];
  const { ids, alphabet } = tokenize(TEXT);
  const { logits, attention } = run(model, ids.slice(0, TEXT.length), model, isOn ? change : {});
  return { ids, alphabet, logits, attention, said: logits.map(argmax) };
}

function drawBug(state) {
  const { model, change, sound, faulty } = BUGS[state.bug];
  const right = outcome(state.bug, false);
  const found = state.broken ? outcome(state.bug, true) : right;
  drawTiles("bug-answers", found, TEXT.length, state.bug === "cache" ? PROMPT : Infinity);
  fillSlots("bug-readout", {
    model: NAMES[model],
    tally: tally(found, data.lag, TEXT.length),
    effect: state.broken ? faulty : sound,
  });

  const scores = repeatedWordScores(model, state.broken ? change : {});
  heatmap(state, "bug-scores", scores, { ...AXES, quantity: "score", limits: LIMITS[model] });
  const weights = found.attention[bestHead(right.attention)];
  const shape = [TEXT.length, TEXT.length];
  heatmap(state, "bug-attention", weights, { ...AXES, quantity: "weight", limits: [0, 1], shape });
}

function showCode({ bug, broken }) {
  for (const block of document.querySelectorAll("[data-bug]")) block.hidden = block.dataset.bug !== bug;
  for (const listing of document.querySelectorAll("[data-code]")) {
    listing.querySelector(".running").hidden = (listing.dataset.code === "faulty") !== broken;
  }
}

export function addBugs() {
  for (const choice of document.getElementsByName("bug")) choice.addEventListener("input", () => set("broken", true));
  for (const draw of [drawBug, showCode]) watch("bugs", draw);
}
