// A card for each replica, under its service, in the order in which a request meets them.

import { element } from "./dom.js";
import { formatNumber } from "./plot.js";

const workerLoad = (worker) => ({ Pending: worker.pending, Restarts: worker.restarts });

const STAGES = [
  ["api", "API", "holds each request", (api) => ({ Requests: api.pending, Tokens: api.generated_tokens, Resumes: api.resumes })],
  ["preprocess", "Preprocess", "text to tokens", workerLoad],
  [
    "engine",
    "Engine",
    "runs the model",
    (engine) => ({
      Running: engine.running,
      Waiting: engine.waiting,
      "KV %": 100 * engine.kv_cache_usage,
      Restarts: engine.restarts,
    }),
  ],
  ["detok", "Detok", "tokens to text", workerLoad],
];

export const nameOf = ({ service, name, of }) => [service, name, of && `of ${of}`].filter(Boolean).join(" ");

/** `areUnloaded` says that having no worker is as it should be. */
export function stages(replicas, areUnloaded) {
  return STAGES.map(([service, title, job, loadOf]) => {
    const cards = replicas.filter((replica) => replica.service === service).map((replica) => card(replica, loadOf(replica)));
    const heading = element("h3", title, element("span.note", job));
    const none = areUnloaded ? element("p.note", "No model is loaded.") : element("p.problem", "No replica has been found.");
    return element("li.stage", heading, cards.length ? cards : none);
  });
}

function card(replica, load) {
  const { service, name, of, state, host, pid, backend, problem, fallbacks = [] } = replica;
  const figures = Object.entries(load).map(([label, value]) =>
    element("div", element("dt", label), element("dd", state === "unknown" ? "–" : formatNumber(value))),
  );
  const place = [host, pid && `pid ${pid}`, backend].filter(Boolean).join(" · ");
  return element(
    "article.replica",
    { "data-service": service, "data-state": state },
    element("header", element("h4", nameOf({ service, name })), element("span.state", state)),
    of && element("p.note", of),
    element("p.note", place || "Not reached yet"),
    element("dl", figures),
    [problem, ...fallbacks].filter(Boolean).map((remark) => element("p.remark", remark)),
  );
}
