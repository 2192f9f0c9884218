/** Making elements. Strings always become text nodes, so nothing that a reader types is read as markup. */

function maker(namespace) {
  return (tag, attributes = {}, ...children) => {
    const element = document.createElementNS(namespace, tag);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    element.append(...children.flat());
    return element;
  };
}

export const html = maker("http://www.w3.org/1999/xhtml");
export const svg = maker("http://www.w3.org/2000/svg");

export const byId = (id) => document.getElementById(id);
export const fill = (id, ...children) => byId(id).replaceChildren(...children.flat());

/** Text that is left alone need not be laid out again. */
export function setText(element, text) {
  if (element.textContent !== String(text)) element.textContent = text;
}

/** Set the text of each element inside `id` that has a `data-slot`. */
export function fillSlots(id, values) {
  for (const slot of byId(id).querySelectorAll("[data-slot]")) setText(slot, values[slot.dataset.slot]);
}

/** With a true minus sign, and none before a zero. */
export const fixed = (value, digits) =>
  value
    .toFixed(digits)
    .replace(/^-(?=[0.]*$)/, "")
    .replace("-", "−");

const thousands = new Intl.NumberFormat("en", { maximumFractionDigits: 6 });
export const grouped = (value) => thousands.format(value).replace("-", "−");
export const percent = (share) => `${Math.round(100 * share)}%`;
export const counted = (count, noun) => `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;

const threeDigits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
export const rough = (value) => threeDigits.format(value || 0).replace("-", "−");
