// Calls the API. Paths are relative, so the page also works under a proxy's prefix.

import { currentKey, replaceKey } from "./key.js";

const CHAT = "v1/chat/completions";
const PATIENCE_MS = 10_000;
const RECONNECT_MS = 60_000;
const RETRY_MS = 500;

export async function getJson(path, patience = PATIENCE_MS) {
  return (await call(path, () => ({ signal: AbortSignal.timeout(patience) }))).json();
}

export async function postJson(path, body) {
  return (await call(path, () => ({ method: "POST", body: JSON.stringify(body) }))).json();
}

/** An error with the `code` and `param` that the server gave. */
const refusalError = ({ message, code, param }, status) => Object.assign(new Error(message), { code, param, status });

const lostError = (message) => Object.assign(new Error(message), { isLost: true });

/**
 * Yields the chunks of a streamed answer. If the API dies, the request is sent again with the same seed, and what has
 * been yielded is passed over. An answer that comes out differently, as it may on a GPU, starts again after a null.
 */
export async function* streamChat(request, signal) {
  const body = { seed: crypto.getRandomValues(new Uint32Array(1))[0], ...request };
  const textOf = (chunk) => JSON.stringify(chunk.choices);
  let shown = [];
  let lostAt = null;
  for (;;) {
    const received = [];
    try {
      for await (const chunk of streamOnce(body, signal)) {
        if (received.push(chunk) > shown.length) {
          shown.push(chunk);
          lostAt = null;
          yield chunk;
        } else if (textOf(chunk) !== textOf(shown[received.length - 1])) {
          shown = [...received];
          yield* [null, ...received];
        }
      }
      return;
    } catch (error) {
      const isPassing = error.isLost || error.code === "shutting_down" || (shown.length && error.status >= 502);
      // Before any answer, a browser cannot tell an API that has just died from a server that is not there.
      const isOverdue = lostAt !== null && (!shown.length || performance.now() - lostAt > RECONNECT_MS);
      if (signal.aborted || !isPassing || isOverdue) throw error;
    }
    lostAt ??= performance.now();
    await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
  }
}

async function* streamOnce(body, signal) {
  const response = await call(CHAT, () => ({ method: "POST", body: JSON.stringify(body), signal }));
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) throw lostError("The connection closed before the answer ended.");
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
    if (!response) throw lostError("The server cannot be reached.");
    if (response.ok) return response;
    const refusal = await response.json().catch(() => null);
    const { status } = response;
    if (status !== 401) throw refusalError({ message: `The server answered ${status}.`, ...refusal?.error }, status);
    await replaceKey(key);
  }
}
