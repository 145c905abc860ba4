// Polls /status, and shows it in the pipeline view and in the header.

import { byId, element, update } from "./dom.js";
import { History } from "./history.js";
import { plot } from "./plot.js";
import { nameOf, stages } from "./replicas.js";
import { getJson } from "./server.js";

const POLL_MS = 1000;
const MAX_EVENTS = 50;
const PLOTS = [
  { title: "Throughput", key: "tokensPerSecond", unit: "tokens/s" },
  { title: "Time to first token", key: "firstTokenMs", unit: "ms", sparse: true },
  { title: "KV cache in use", key: "kvPercent", unit: "%" },
  { title: "Resumes", key: "resumes", unit: "in all" },
];

const history = new History();
let lastSeen = new Map(); // each worker's last entry, by its name

/** `onReady` is called whenever the server has become ready. */
export async function watchPipeline(onReady) {
  for (let wasReady = false; ; await new Promise((resolve) => setTimeout(resolve, POLL_MS))) {
    const status = await getJson("status").catch(() => null);
    const isReady = status?.replicas.some(({ service, state }) => service === "api" && state === "ready");
    if (isReady && !wasReady) onReady();
    wasReady = isReady;
    byId("stages").classList.toggle("stale", !status);
    if (status) show(status, isReady);
    else showHealth("down", "Unreachable");
  }
}

function show({ model, replicas }, isReady) {
  const now = performance.now();
  const workers = replicas.filter(({ service }) => service !== "api");
  history.add(replicas, now);
  byId("pipeline-model").textContent = model;
  update(byId("stages"), stages([...history.apis, ...workers]));
  update(byId("plots"), PLOTS.map((each) => plot(each, history.points, now)));
  noteChanges(workers);
  const ready = workers.filter(({ state }) => state === "ready").length;
  if (!isReady) showHealth("loading", "Not ready");
  else if (ready < workers.length) showHealth("loading", `${ready} of ${workers.length} ready`);
  else showHealth("ready", "Ready");
}

function showHealth(state, text) {
  const health = byId("health");
  health.dataset.state = state;
  if (health.textContent !== text) health.textContent = text; // or a screen reader would say it every second
}

function noteChanges(workers) {
  const seen = new Map(workers.map((worker) => [nameOf(worker), worker]));
  for (const [name, { state, pid }] of seen) {
    const before = lastSeen.get(name);
    // A worker may die and come back between two polls.
    if (before && before.state !== "down" && before.pid !== pid) addEvent("down", `${name} went down`);
    if (before ? before.state === state && before.pid === pid : !lastSeen.size) continue;
    addEvent(state, state === "down" ? `${name} went down` : `${name} is ${state}`);
  }
  for (const name of lastSeen.keys()) if (!seen.has(name)) addEvent("draining", `${name} has left`);
  lastSeen = seen;
}

function addEvent(state, text) {
  const events = byId("events");
  const time = element("time", new Date().toLocaleTimeString());
  events.prepend(element("li", time, element("span.state", { "data-state": state }, text)));
  events.children[MAX_EVENTS]?.remove();
}
