// What the page knows of the server's models: the picker with their states, and what a question is waiting for.

import { byId, element, say, update } from "./dom.js";
import { formatNumber } from "./plot.js";
import { getJson } from "./server.js";
import { recall, remember } from "./store.js";

const STATES = { ready: "loaded", unloaded: "not loaded" };
const OTHER_TASKS = { embed: "embeds only", classify: "classifies only" };

const picker = byId("settings").elements.model;
let cards = []; // from /v1/models
let status = null; // null while the server is away
let lastStates = "";
let wanted = recall("localStorage", "model");

export const chosenModel = () => picker.value;
export const contextOf = (name) => cards.find(({ id }) => id === name)?.max_model_len ?? Infinity;

export function startModels() {
  picker.onfocus = loadCards; // Adapters come and go while the server runs.
  picker.onchange = () => {
    wanted = picker.value;
    remember("localStorage", "model", wanted);
    draw();
  };
}

export function noteStatus(latest) {
  status = latest;
  const states = JSON.stringify(status?.models.map(({ name, state }) => [name, state]) ?? null);
  if (status && states !== lastStates) loadCards(); // A context is known only once its model has loaded.
  lastStates = states;
}

/** Why a request to this model has no token yet. */
export function describeWait(name) {
  const model = statusOf(name);
  if (model?.state === "loading") return "Loading the model";
  if (model && model.state !== "ready") return model.waiting ? "Waiting for room to load the model" : "Sending";
  const workers = status?.replicas.filter((each) => each.model === model?.name) ?? [];
  const tokens = workers.reduce((total, worker) => total + (worker.queued_tokens ?? 0), 0);
  if (tokens) return `Reading the prompt: the engine has ${formatNumber(tokens)} tokens to go`;
  const isPreparing = workers.some(({ service, pending }) => service === "preprocess" && pending);
  return isPreparing ? "Preparing the prompt" : "Waiting for the first token";
}

/** An adapter, or a second name, has the state of its base model. */
function statusOf(name) {
  const base = cards.find(({ id }) => id === name)?.parent ?? name;
  return status?.models.find(({ names }) => names.includes(base));
}

async function loadCards() {
  const listing = await getJson("v1/models").catch(() => null);
  if (listing) cards = listing.data;
  else lastStates = ""; // to try again at the next poll
  draw();
}

function draw() {
  const broken = status?.models.filter(({ name }) => !cards.some(({ id }) => id === name)) ?? [];
  const options = [...cards, ...broken.map(({ name }) => ({ id: name }))].map(({ id, parent }) => {
    const { state, task } = statusOf(id) ?? {};
    const remarks = [parent && "adapter", OTHER_TASKS[task], STATES[state] ?? state].filter(Boolean);
    return element("option", { value: id }, remarks.length ? `${id} (${remarks.join(", ")})` : id);
  });
  update(picker, options);
  const chats = cards.filter(({ id }) => !OTHER_TASKS[statusOf(id)?.task]);
  picker.value = options.some(({ value }) => value === wanted) ? wanted : (chats[0] ?? cards[0])?.id;
  byId("welcome-model").textContent = picker.value;
  say(byId("model-problem"), statusOf(picker.value)?.problem ?? "");
}
