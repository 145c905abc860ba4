// Turns the counters in successive answers from /status into the points that the plots show.

const WINDOW_MS = 120_000;
const FORGET_API_MS = 10_000;

/** Behind a proxy each poll may reach another API replica, whose counters are its own: so rates are kept for each. */
export class History {
  points = []; // each is { at, tokensPerSecond, firstTokenMs, kvPercent, resumes }; null where there is no figure
  #apis = new Map();

  get apis() {
    return [...this.#apis.values()].map(({ entry }) => entry);
  }

  add(replicas, at) {
    const entry = replicas.find(({ service }) => service === "api");
    const id = `${entry.host} ${entry.pid}`;
    for (const [each, seen] of this.#apis) if (at - seen.at > FORGET_API_MS) this.#apis.delete(each);
    const before = this.#apis.get(id);
    const rise = (counter) => (before ? Math.max(0, entry[counter] - before.entry[counter]) : 0);
    this.#apis.set(id, { entry, at, rate: before ? (1000 * rise("generated_tokens")) / (at - before.at) : 0 });

    const engines = replicas.filter(({ num_blocks }) => num_blocks);
    const blocks = sum(engines, (engine) => engine.num_blocks);
    this.points = this.points.filter((point) => at - point.at < WINDOW_MS);
    this.points.push({
      at,
      tokensPerSecond: sum([...this.#apis.values()], (api) => api.rate),
      firstTokenMs: rise("first_tokens") ? (1000 * rise("first_token_seconds")) / rise("first_tokens") : null,
      kvPercent: blocks ? (100 * sum(engines, (engine) => engine.kv_cache_usage * engine.num_blocks)) / blocks : null,
      resumes: sum(this.apis, (api) => api.resumes),
    });
  }
}

const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
