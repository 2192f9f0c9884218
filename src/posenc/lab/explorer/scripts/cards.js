/** A word's vectors as numbers. Channels run downwards, so that any width fits a phone. */

import { fixed, html } from "explorer/dom.js";

/** `vectors` maps the heading of each column to its vector. */
export function card(word, note, vectors) {
  const columns = Object.values(vectors);
  const headings = ["channel", ...Object.keys(vectors)].map((text) => html("th", { scope: "col" }, text));
  const rows = columns[0].map((_, channel) => {
    const numbers = columns.map((vector) => html("td", {}, fixed(vector[channel], 6)));
    return html("tr", {}, html("th", { scope: "row" }, `${channel}`), numbers);
  });
  const caption = html("caption", {}, html("b", {}, html("bdi", {}, word)), note);
  return html("table", {}, caption, html("thead", {}, html("tr", {}, headings)), html("tbody", {}, rows));
}
