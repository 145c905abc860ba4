// The form with the model, the system prompt and the sampling settings.

import { byId } from "./dom.js";
import { chosenModel, startModels } from "./models.js";
import { recall, remember } from "./store.js";

const form = byId("settings");
const toggle = byId("show-settings"); // shown only where the form has no room beside the chat
const typed = [...form.querySelectorAll("input, textarea")];

export function startSettings() {
  form.onsubmit = (event) => event.preventDefault();
  toggle.onclick = () => open(!form.classList.contains("open"));
  const saved = recall("localStorage", "settings") ?? {};
  for (const field of typed) {
    field.value = saved[field.name] ?? "";
    field.oninput = () => remember("localStorage", "settings", Object.fromEntries(typed.map((it) => [it.name, it.value])));
  }
  startModels();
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
    ...(chosenModel() && { model: chosenModel() }),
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
