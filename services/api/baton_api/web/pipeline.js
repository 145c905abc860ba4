// Polls /status, and shows it in the pipeline view and in the header.

import { byId, element, update } from "./dom.js";
import { History } from "./history.js";
import { plot } from "./plot.js";
import { nameOf, stages } from "./replicas.js";
import { getJson } from "./server.js";

const POLL_MS = 1000;
const PATIENCE_MS = 4000; // A server that hangs is shown as away after this long.
const MAX_EVENTS = 50;
const PLOTS = [
  { title: "Throughput", key: "tokensPerSecond", unit: "tokens/s" },
  { title: "Time to first token", key: "firstTokenMs", unit: "ms", sparse: true },
  { title: "KV cache in use", key: "kvPercent", unit: "%" },
  { title: "Resumes", key: "resumes", unit: "in all" },
];

const history = new History();
let lastSeen = null; // each worker's last entry, by its name
let cards = [];
let isAway = false;

/** `onStatus` gets each answer from /status, or null while there is none. */
export async function watchPipeline(onStatus) {
  for (; ; await new Promise((resolve) => setTimeout(resolve, POLL_MS))) {
    const status = await getJson("status", PATIENCE_MS).catch(() => null);
    const now = performance.now();
    onStatus(status);
    byId("stages").classList.toggle("stale", !status);
    if (isAway === Boolean(status)) addEvent(status ? "ready" : "down", status ? "The server is back" : "The server cannot be reached");
    isAway = !status;
    if (status) show(status, now);
    else showOutage(now);
    update(byId("plots"), PLOTS.map((each) => plot(each, history.points, now)));
  }
}

function show({ models, replicas }, now) {
  const isReady = replicas.some(({ service, state }) => service === "api" && state === "ready");
  const workers = replicas.filter(({ service }) => service !== "api").map((each) => ({ ...each, of: models.length > 1 && each.model }));
  if (history.add(replicas, now)) addEvent("down", "The API was restarted");
  byId("pipeline-model").textContent = models.length === 1 ? models[0].name : `${models.length} models`;
  cards = [...history.apis, ...workers];
  update(byId("stages"), stages(cards, isReady && !workers.length));
  noteChanges(workers);
  const ready = workers.filter(({ state }) => state === "ready").length;
  if (!isReady) showHealth("loading", "Not ready");
  else if (ready < workers.length) showHealth("loading", `${ready} of ${workers.length} ready`);
  else showHealth("ready", "Ready");
}

function showOutage(now) {
  history.addGap(now);
  update(byId("stages"), stages(cards.map((card) => ({ ...card, state: "unknown" })), false));
  for (const worker of lastSeen?.values() ?? []) worker.wasOutOfSight = true;
  showHealth("down", "Unreachable");
}

function showHealth(state, text) {
  const health = byId("health");
  health.dataset.state = state;
  if (health.textContent !== text) health.textContent = text; // or a screen reader would say it every second
}

function noteChanges(workers) {
  const seen = new Map();
  for (const worker of workers) {
    const [name, { state, pid }] = [nameOf(worker), worker];
    const before = lastSeen?.get(name);
    // An API that has just started knows nothing yet of a worker that has no pid.
    seen.set(name, pid === null && before ? before : worker);
    if (!lastSeen || pid === null || (before?.state === state && before.pid === pid)) continue;
    // A worker may die and come back between two polls. One that went with the whole server has had its event.
    if (before?.pid && before.pid !== pid && before.state !== "down" && !before.wasOutOfSight) addEvent("down", `${name} went down`);
    addEvent(state, state === "down" ? `${name} went down` : `${name} is ${state}`);
  }
  for (const [name, { wasOutOfSight }] of lastSeen ?? []) if (!seen.has(name) && !wasOutOfSight) addEvent("draining", `${name} has left`);
  lastSeen = seen;
}

function addEvent(state, text) {
  const events = byId("events");
  const time = element("time", new Date().toLocaleTimeString());
  events.prepend(element("li", time, element("span.state", { "data-state": state }, text)));
  events.children[MAX_EVENTS]?.remove();
}
