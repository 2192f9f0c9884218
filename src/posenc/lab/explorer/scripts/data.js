/** Limits, weights and tables that the library wrote into the page. */
export const data = JSON.parse(document.getElementById("data").textContent);
