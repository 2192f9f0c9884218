import { dot, softmax } from "explorer/vectors.js";

export const score = (query, key) => dot(query, key) / Math.sqrt(query.length);

/** One head. `weights[i]` ends at key `i` if it is causal. `bias` takes how far back a key is. */
export function attend(queries, keys, values, { causal = false, bias = () => 0 } = {}) {
  const weights = queries.map((query, i) => {
    const seen = causal ? keys.slice(0, i + 1) : keys;
    return softmax(seen.map((key, j) => score(query, key) + bias(i - j)));
  });
  return { weights, vectors: weights.map((row) => weightedSum(row, values)) };
}

function weightedSum(weights, values) {
  const total = values[0].map(() => 0);
  for (let j = 0; j < weights.length; j++) {
    for (let channel = 0; channel < total.length; channel++) total[channel] += weights[j] * values[j][channel];
  }
  return total;
}
