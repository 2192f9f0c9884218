/** The reader's sentence, and made-up embeddings for its words. */

import { data } from "explorer/data.js";
import { counted } from "explorer/dom.js";
import { range } from "explorer/vectors.js";

const split = (text) => text.split(/\s+/).filter(Boolean);

/** The words to show, and a message if they are not all that was typed, or too few to reorder. */
export function read(text) {
  const words = split(text);
  const characters = [...words.join(" ")];
  if (words.length === 0) return { words, message: "Type a few words, with spaces between them." };
  if (words.length > data.maxWords || characters.length > data.maxCharacters) {
    const found = `That is ${counted(words.length, "word")} and ${counted(characters.length, "character")}.`;
    return {
      words: split(characters.slice(0, data.maxCharacters).join("")).slice(0, data.maxWords),
      message: `${found} The page shows only the first ${data.maxWords} words or ${data.maxCharacters} characters.`,
    };
  }
  return { words, message: words.length === 1 ? "One word has no order. Add another, after a space." : "" };
}

/** Numbers between −1 and 1 that depend only on the word: its FNV-1a hash seeds a linear congruential generator. */
export function embedding(word, dim) {
  let state = 2166136261;
  for (const character of word) state = Math.imul(state ^ character.codePointAt(0), 16777619);
  return range(dim).map(() => {
    state = Math.imul(state ^ (state >>> 15), 1664525) + 1013904223;
    return (state >>> 0) / 2 ** 31 - 1;
  });
}
