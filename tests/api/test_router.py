"""Which engine a request is sent to."""

import random
from collections import Counter

from baton_api.replicas.router import Router
from baton_shared.messages.engine import EngineLoad, Step
from baton_shared.prefix import BLOCK_SIZE, PrefixChain


class Cluster:
    """Engines that only count and cache, and API replicas that hear from all of them."""

    def __init__(self, engines, apis=1):
        self.routers = [Router() for _ in range(apis)]
        self.running, self.cached = Counter(), {}
        for number in range(engines):
            self.add(f"engine {number}")

    def add(self, name):
        self.cached[name] = set()
        for router in self.routers:
            router.add(name)

    def choose(self, prompt, api=0):
        return self.routers[api].choose(list(self.cached), PrefixChain().extend(prompt), len(prompt))

    def start(self, prompt, api=0):
        """(the engine, its cached tokens)"""
        name, digests = self.choose(prompt, api), PrefixChain().extend(prompt)
        hits = BLOCK_SIZE * len(self.cached[name].intersection(digests))
        self.cached[name].update(digests)
        self.report(name, 1, stored=b"".join(digests))
        return name, hits

    def report(self, name, change, queued_tokens=0, **fields):
        self.running[name] += change
        for router in self.routers:
            router.observe(name, Step(EngineLoad(self.running[name], queued_tokens=queued_tokens), **fields))


def tokens(rng, count):
    return rng.choices(range(30_000), k=count)


def test_conversations_stay_on_their_engine_and_the_engines_share_them():
    rng, cluster = random.Random(0), Cluster(engines=2, apis=2)
    system = tokens(rng, 24)
    histories, places = [list(system) for _ in range(16)], {}
    reusable = hits = 0
    for _ in range(120):
        number = rng.randrange(16)
        history = histories[number]
        if number in places:
            cluster.report(places[number], -1)
        sent_before = len(history) // BLOCK_SIZE * BLOCK_SIZE if number in places else 0
        history += tokens(rng, 40)
        places[number], found = cluster.start(history, api=rng.randrange(2))
        reusable, hits = reusable + sent_before, hits + min(found, sent_before)
    assert hits >= 0.98 * reusable
    assert min(cluster.running.values()) >= 6


def test_one_hot_prefix_spreads_over_all_engines_and_a_new_one_takes_work_at_once():
    rng, cluster = random.Random(0), Cluster(engines=4)
    prefix = tokens(rng, 4000)
    for _ in range(32):
        cluster.start(prefix + tokens(rng, 40))
    assert set(cluster.running.values()) == {8}
    cluster.add("new")
    assert cluster.start(prefix + tokens(rng, 40))[0] == "new"


def test_api_replicas_break_ties_alike_but_not_always_the_same_way():
    rng, cluster = random.Random(0), Cluster(engines=8, apis=2)
    prompts = [tokens(rng, 40) for _ in range(100)]
    chosen = [cluster.choose(prompt, api=0) for prompt in prompts]
    cluster.cached = dict(reversed(cluster.cached.items()))
    assert [cluster.choose(prompt, api=1) for prompt in prompts] == chosen
    assert len(set(chosen)) == 8


def test_what_was_sent_counts_until_the_engine_counts_it():
    cluster = Cluster(engines=2)
    [router], prompt = cluster.routers, [1] * 40
    first = cluster.choose(prompt)
    router.note_sent(first, 7, [], 40)
    cluster.report(first, 0, last_id=6)
    assert cluster.choose(prompt) != first
    cluster.report(first, 0, last_id=7)
    assert cluster.choose(prompt) == first


def test_a_cached_prefix_outweighs_some_load_but_not_a_long_queue_and_not_once_evicted():
    cluster, prompt = Cluster(engines=2), list(range(64))
    home, _ = cluster.start(prompt)
    assert cluster.choose(prompt) == home
    cluster.report(home, 0, queued_tokens=10_000)
    assert cluster.choose(prompt) != home
    cluster.report(home, 0, evicted=PrefixChain().extend(prompt)[0])  # as a sliding window does
    assert cluster.choose(prompt) == home
    cluster.report(home, 0, evicted=b"".join(PrefixChain().extend(prompt)))
    assert cluster.choose(prompt) != home


def test_api_replicas_that_hear_the_same_loads_do_not_all_pick_one_engine_of_many():
    rng, cluster = random.Random(0), Cluster(engines=32, apis=8)
    for running, name in enumerate(cluster.cached):
        cluster.report(name, running)
    chosen = {cluster.choose(tokens(rng, 40), api) for api in range(8)}
    assert len(chosen) >= 4 and chosen <= set(list(cluster.cached)[:8])
