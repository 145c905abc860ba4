// A small plot of one figure over time, under its latest value.

import { element } from "./dom.js";

const SVG = "http://www.w3.org/2000/svg";
const MIN_SPAN_MS = 20_000;

export const formatNumber = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });

/** `sparse` is for a figure that only some points have: they are drawn as dots. */
export function plot({ title, key, unit, sparse }, points, now) {
  const known = points.filter((point) => point[key] !== null);
  const top = roundUp(Math.max(1, ...known.map((point) => point[key])));
  const span = Math.max(MIN_SPAN_MS, now - points[0].at);
  // The drawing is 100 by 100, stretched to fit.
  const spot = (point) => [100 * (1 - (now - point.at) / span), 100 * (1 - point[key] / top)];
  const svg = shape("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" });
  if (sparse) {
    svg.append(shape("path", { class: "dots", d: known.map((point) => `M${spot(point)}h0`).join("") }));
  } else {
    const runs = [[]]; // A point with no figure ends a line.
    for (const point of points) point[key] === null ? runs.push([]) : runs.at(-1).push(spot(point));
    const lines = runs.filter((run) => run.length).map((run) => [`M${run.join("L")}`, run[0][0]]);
    const areas = lines.map(([line, start]) => `${line}V100H${start}Z`).join("");
    svg.append(shape("path", { class: "area", d: areas }), shape("path", { class: "line", d: lines.map(([line]) => line).join("") }));
  }
  const latest = (sparse ? known : points).at(-1)?.[key] ?? null;
  const value = element("span.value", latest === null ? "–" : formatNumber(latest), element("small", unit));
  const caption = element("figcaption", element("span.note", title), value);
  const scale = element("span.scale.note", element("span", `last ${Math.round(span / 1000)} s`), `0 to ${formatNumber(top)}`);
  return element("figure.plot", caption, svg, scale);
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
