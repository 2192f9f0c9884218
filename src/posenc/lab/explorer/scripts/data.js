/** Limits, weights and tables that the library wrote into the page. */
export const data = JSON.parse(document.getElementById("data").textContent);

/** From float16 in base64: a sign, five bits of exponent and ten of fraction. */
export function unpack(text) {
  const bytes = atob(text);
  const values = new Float32Array(bytes.length / 2);
  for (let index = 0; index < values.length; index++) {
    const bits = bytes.charCodeAt(2 * index) | (bytes.charCodeAt(2 * index + 1) << 8);
    const [exponent, fraction] = [(bits >> 10) & 31, bits & 1023];
    const size = exponent ? (1024 + fraction) * 2 ** (exponent - 25) : fraction * 2 ** -24;
    values[index] = bits >> 15 ? -size : size;
  }
  return values;
}
