// The form with the model, the system prompt and the sampling settings.

import { byId, element, update } from "./dom.js";
import { getJson } from "./server.js";

const form = byId("settings");
const toggle = byId("show-settings"); // shown only where the form has no room beside the chat
const models = form.elements.model;

export function startSettings() {
  form.onsubmit = (event) => event.preventDefault();
  toggle.onclick = () => open(!form.classList.contains("open"));
  models.onfocus = loadModels; // Adapters come and go while the server runs.
  models.onchange = () => (byId("welcome-model").textContent = models.value);
}

export async function loadModels() {
  const listing = await getJson("v1/models").catch(() => null);
  if (!listing) return; // The header says that the server is away.
  const chosen = models.value;
  update(models, listing.data.map(({ id, parent }) => element("option", { value: id }, parent ? `${id} (adapter)` : id)));
  if (listing.data.some(({ id }) => id === chosen)) models.value = chosen;
  models.onchange();
}

/** Points at the first field that is wrong, if one is. */
export function checkSettings() {
  if (!form.checkValidity()) open(true);
  return form.reportValidity();
}

/** The request for a streamed answer to these messages. */
export function requestFor(messages) {
  const system = form.elements.system.value.trim();
  const numbers = [...form.querySelectorAll("input")].filter((input) => input.value);
  return {
    ...(models.value && { model: models.value }),
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
    ...Object.fromEntries(numbers.map((input) => [input.name, input.valueAsNumber])),
    stream: true,
    stream_options: { include_usage: true, continuous_usage_stats: true },
  };
}

function open(isOpen) {
  form.classList.toggle("open", isOpen);
  toggle.setAttribute("aria-expanded", isOpen);
}
