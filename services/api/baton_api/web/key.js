// Holds the API key for this tab, and asks for it when the server does.

import { byId } from "./dom.js";

const STORED_AS = "baton-api-key";

let key = "";
let asking = null;
withStorage((storage) => (key = storage.getItem(STORED_AS) ?? ""));

export const currentKey = () => key;

/** Resolves once there is a new key to try. Calls that were refused together share one question. */
export async function replaceKey(refused) {
  if (key !== refused) return;
  asking ??= ask().finally(() => (asking = null));
  await asking;
}

async function ask() {
  const dialog = byId("key-dialog");
  byId("key-problem").hidden = !key;
  dialog.showModal();
  await new Promise((resolve) => (dialog.onclose = resolve));
  key = byId("key").validity.valid ? byId("key").value.trim() : "";
  byId("key").value = "";
  withStorage((storage) => storage.setItem(STORED_AS, key));
}

function withStorage(use) {
  try {
    use(sessionStorage);
  } catch {
    // The browser blocks storage, so a reload asks again.
  }
}
