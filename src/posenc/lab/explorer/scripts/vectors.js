/** Arithmetic on plain arrays of numbers. */

export const range = (count, start = 0) => Array.from({ length: count }, (_, index) => start + index);
export const clamp = (value, low, high) => Math.min(high, Math.max(low, value));
export const sum = (values) => values.reduce((total, value) => total + value, 0);
export const add = (a, b) => a.map((value, index) => value + b[index]);
export const norm = (a) => Math.sqrt(dot(a, a));
export const distance = (a, b) => norm(a.map((value, index) => value - b[index]));
export const cosine = (a, b) => dot(a, b) / (norm(a) * norm(b));
export const argmax = (values) => values.indexOf(Math.max(...values));

export function dot(a, b) {
  let total = 0;
  for (let index = 0; index < a.length; index++) total += a[index] * b[index];
  return total;
}

export function softmax(scores) {
  let [highest, total] = [-Infinity, 0];
  for (let index = 0; index < scores.length; index++) highest = Math.max(highest, scores[index]);
  const weights = [];
  for (let index = 0; index < scores.length; index++) {
    weights.push(Math.exp(scores[index] - highest));
    total += weights[index];
  }
  for (let index = 0; index < scores.length; index++) weights[index] /= total;
  return weights;
}
