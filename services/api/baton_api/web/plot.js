// A small plot of one figure over time, under its latest value.

import { element } from "./dom.js";
import { WINDOW_MS } from "./history.js";

const SVG = "http://www.w3.org/2000/svg";

export const formatNumber = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });

/** `sparse` is for a figure that only some points have: they are drawn as dots. */
export function plot({ title, key, unit, sparse }, points, now) {
  const known = points.filter((point) => point[key] !== null);
  const top = roundUp(Math.max(1, ...known.map((point) => point[key])));
  // The drawing is 100 by 100, stretched to fit.
  const spots = known.map((point) => [100 * (1 - (now - point.at) / WINDOW_MS), 100 * (1 - point[key] / top)]);
  const svg = shape("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" });
  if (sparse) {
    svg.append(shape("path", { class: "dots", d: spots.map((spot) => `M${spot}h0`).join("") }));
  } else if (spots.length) {
    const line = `M${spots.join("L")}`;
    svg.append(shape("path", { class: "area", d: `${line}V100H${spots[0][0]}Z` }), shape("path", { class: "line", d: line }));
  }
  const value = element("span.value", known.length ? formatNumber(known.at(-1)[key]) : "–", element("small", unit));
  const caption = element("figcaption", element("span.note", title), value);
  return element("figure.plot", caption, element("span.top.note", { "aria-hidden": "true" }, formatNumber(top)), svg);
}

/** To 1, 2 or 5 times a power of ten. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 5, 10].find((step) => step * power >= value) * power;
}

function shape(tag, attributes) {
  const node = document.createElementNS(SVG, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}
