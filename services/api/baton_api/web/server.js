// Calls the API. Paths are relative, so the page also works under a proxy's prefix.

import { currentKey, replaceKey } from "./key.js";

const CHAT = "v1/chat/completions";
const PATIENCE_MS = 10_000;

export async function getJson(path, patience = PATIENCE_MS) {
  return (await call(path, () => ({ signal: AbortSignal.timeout(patience) }))).json();
}

export async function postJson(path, body) {
  return (await call(path, () => ({ method: "POST", body: JSON.stringify(body) }))).json();
}

/** An error with the `code` and `param` that the server gave. */
const refusalError = ({ message, code, param }) => Object.assign(new Error(message), { code, param });

/** Yields the chunks of a streamed answer. */
export async function* streamChat(body, signal) {
  const response = await call(CHAT, () => ({ method: "POST", body: JSON.stringify(body), signal }));
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection closed before the answer ended.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw refusalError(chunk.error);
      yield chunk;
    }
  }
}

/** The same request for a shell. The body is a here-document, since a picture would not fit in an argument. */
export function chatAsCurl({ stream, stream_options, ...body }) {
  const url = new URL(CHAT, location).href.replaceAll("'", "%27");
  const parts = [
    `curl '${url}'`,
    "-H 'Content-Type: application/json'",
    currentKey() && '-H "Authorization: Bearer $BATON_API_KEY"',
    `--data-binary @- <<'JSON'\n${JSON.stringify(body, null, 2)}\nJSON\n`,
  ];
  return parts.filter(Boolean).join(" \\\n  ");
}

/** `options` is a function, so that a time limit starts afresh after the wait for a key. */
async function call(path, options) {
  for (;;) {
    const key = currentKey();
    const headers = {
      "Content-Type": "application/json",
      "X-Requested-With": "fetch", // Behind a proxy, this tells the API that no other site's page is calling.
      ...(key && { Authorization: `Bearer ${key}` }),
    };
    const response = await fetch(path, { headers, ...options() }).catch(() => null);
    if (!response) throw new Error("The server cannot be reached.");
    if (response.ok) return response;
    const refusal = await response.json().catch(() => null);
    if (response.status !== 401) throw refusalError({ message: `The server answered ${response.status}.`, ...refusal?.error });
    await replaceKey(key);
  }
}
