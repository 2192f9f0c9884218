/** The formulas. The tests compare each with the library's. */

import { data } from "explorer/data.js";
import { range } from "explorer/vectors.js";

export const BASE = 10000;

export const frequency = (pair, dim, base = BASE) => base ** ((-2 * pair) / dim);

function waves(dim, angleOf) {
  const values = [];
  for (let pair = 0; pair < dim / 2; pair++) {
    const angle = angleOf(pair);
    values.push(Math.sin(angle), Math.cos(angle));
  }
  return values;
}

export const sinusoid = (position, dim, base = BASE) => waves(dim, (pair) => position * frequency(pair, dim, base));

export function sinusoidTable(length, dim, base) {
  const frequencies = range(dim / 2).map((pair) => frequency(pair, dim, base));
  return range(length).map((position) => waves(dim, (pair) => position * frequencies[pair]));
}

/** As a module computes it that was cast to bfloat16 before it formed its angles. */
export const sinusoidInBfloat16 = (position, dim) =>
  waves(dim, (pair) => bfloat16(bfloat16(position) * bfloat16(frequency(pair, dim))));

export const gridSinusoid = (row, column, dim) => [...sinusoid(row, dim / 2), ...sinusoid(column, dim / 2)];

/**
 * RoPE, which pairs each channel of the first half with the same channel of the second. Each channel takes the angle of
 * its `pairOf`, which a bug gets wrong.
 */
export function rotate(vector, position, pairOf = (channel) => channel % (vector.length / 2)) {
  const half = vector.length / 2;
  return vector.map((value, channel) => {
    const angle = position * frequency(pairOf(channel), vector.length);
    const partner = channel < half ? -vector[channel + half] : vector[channel - half];
    return value * Math.cos(angle) + partner * Math.sin(angle);
  });
}

/** T5's bucket, in a decoder, for a key that is so many places before the query. */
export const bucket = (placesBack) => data.buckets[Math.max(0, (data.buckets.length - 1) / 2 - placesBack)];

/** bfloat16 is the upper half of a float32. Ties round to even. */
export function bfloat16(value) {
  const float = new Float32Array([value]);
  const bits = new Uint32Array(float.buffer);
  bits[0] = (bits[0] + 0x7fff + ((bits[0] >>> 16) & 1)) & 0xffff0000;
  return float[0];
}
