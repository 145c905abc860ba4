// Turns the counters in successive answers from /status into the points that the plots show.

const WINDOW_MS = 120_000;
const FORGET_API_MS = 10_000;
const GAP = { tokensPerSecond: null, firstTokenMs: null, kvPercent: null, resumes: null };

/** Behind a proxy each poll may reach another API replica, whose counters are its own: so rates are kept for each. */
export class History {
  points = []; // each is { at, tokensPerSecond, firstTokenMs, kvPercent, resumes }; null where there is no figure
  #apis = new Map();
  #known = new Set(); // every API that has answered

  get apis() {
    return [...this.#apis.values()].map(({ entry }) => entry);
  }

  /** For a poll that got no answer. */
  addGap(at) {
    this.#apis.clear();
    this.#push({ at, ...GAP });
  }

  /** Returns whether a new API has taken the place of another on its host. */
  add(replicas, at) {
    const entry = replicas.find(({ service }) => service === "api");
    const id = `${entry.host} ${entry.pid}`;
    for (const [each, seen] of this.#apis) if (at - seen.at > FORGET_API_MS) this.#apis.delete(each);
    const replaced = this.#known.has(id) ? [] : [...this.#apis].filter(([, seen]) => seen.entry.host === entry.host);
    if (replaced.length) this.#push({ at, ...GAP });
    for (const [each] of replaced) this.#apis.delete(each);
    this.#known.add(id);
    const before = this.#apis.get(id);
    const rise = (counter) => (before ? Math.max(0, entry[counter] - before.entry[counter]) : 0);
    this.#apis.set(id, { entry, at, rate: before ? (1000 * rise("generated_tokens")) / (at - before.at) : 0 });

    const engines = replicas.filter(({ num_blocks }) => num_blocks);
    const blocks = sum(engines, (engine) => engine.num_blocks);
    this.#push({
      at,
      tokensPerSecond: sum([...this.#apis.values()], (api) => api.rate),
      firstTokenMs: rise("first_tokens") ? (1000 * rise("first_token_seconds")) / rise("first_tokens") : null,
      kvPercent: blocks ? (100 * sum(engines, (engine) => engine.kv_cache_usage * engine.num_blocks)) / blocks : null,
      resumes: sum(this.apis, (api) => api.resumes),
    });
    return replaced.length > 0;
  }

  #push(point) {
    this.points = [...this.points.filter(({ at }) => point.at - at < WINDOW_MS), point];
  }
}

const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
