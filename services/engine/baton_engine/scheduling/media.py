"""Plans the towers' work: what a chunk of a prompt needs encoded, within the step's budget, and what stays cached."""

from collections import OrderedDict

from msgspec.structs import replace

from baton_engine.scheduling.plan import NO_END, CrossStore, MediaEmbedding, TowerRun
from baton_engine.scheduling.sequence import Sequence
from baton_engine.scheduling.step import ScheduledStep
from baton_shared.messages.prompt import MediaUnit


class MediaPlanner:
    """Mirrors the executor's cache of tower outputs, which holds `max_rows` besides those that a step reads."""

    def __init__(self, max_rows: int) -> None:
        self._max_rows = max_rows
        self._rows_of: OrderedDict[bytes, int] = OrderedDict()  # least recently used first
        self._rows = 0
        self._undone: list[bytes] = []  # outputs of steps that were taken back, which the executor may hold

    def plan(self, step: ScheduledStep, sequence: Sequence, count: int) -> int:
        """Plan the media of the sequence's next `count` tokens, and return how many of them can run in this step."""
        start = sequence.num_computed_tokens
        stop = start + count
        needed = []
        # The tokens before the first span attend to every unit, so they need them all at once.
        is_leading = any(span.is_leading and start < span.stop for span in sequence.cross_spans[:1])
        for index, unit in enumerate(sequence.request.prompt.media):
            first = start if is_leading else _first_use(unit, start)
            if first >= stop or index in sequence.stored_cross_units:
                continue
            if self._encode(step, sequence, unit):
                needed.append((index, unit))
            else:
                stop = first
        for index, unit in needed:
            step.with_media.add(sequence)
            if unit.cross_keys:
                _store_cross_keys(step, sequence, index)
            else:
                _embed(step, unit, start, stop)
        return stop - start

    def _encode(self, step: ScheduledStep, sequence: Sequence, unit: MediaUnit) -> bool:
        """Have the step encode the unit, unless its output is cached. False if the step has no budget left for it."""
        if unit.digest not in self._rows_of:
            # A unit cannot be split, so the first of a step runs whatever it costs.
            if step.plan.tower_runs and unit.cost > step.encoder_tokens_left:
                return False
            step.encoder_tokens_left -= unit.cost
            tensors = {name: step.attach(sequence, ref) for name, ref in unit.tensors.items()}
            step.plan.tower_runs.append(TowerRun(sequence.slot, replace(unit, tensors=tensors)))
            self._rows_of[unit.digest] = unit.rows
            self._rows += unit.rows
        self._rows_of.move_to_end(unit.digest)
        return True

    def evict(self, step: ScheduledStep) -> None:
        """Once a step is planned, have it drop the oldest outputs that it does not read."""
        plan = step.plan
        plan.freed_tower_outputs, self._undone = self._undone, []
        if not plan.tower_runs:
            return
        in_use = {span.digest for span in plan.embeddings} | {store.digest for store in plan.cross_stores}
        in_use |= {run.unit.digest for run in plan.tower_runs}
        for digest in [digest for digest in self._rows_of if digest not in in_use]:
            if self._rows <= self._max_rows:
                break
            self._rows -= self._rows_of.pop(digest)
            plan.freed_tower_outputs.append(digest)

    def undo(self, step: ScheduledStep) -> None:
        for tower_run in step.plan.tower_runs:
            self._rows -= self._rows_of.pop(tower_run.unit.digest, 0)  # A later step may have dropped it.
            self._undone.append(tower_run.unit.digest)
        for sequence in step.with_media:
            sequence.stored_cross_units.clear()


def keep_pictures_whole(step: ScheduledStep, sequence: Sequence, count: int) -> int:
    """Resize a chunk of `count` tokens so that it does not end inside a picture. 0 means that it waits for a step."""
    start = sequence.num_computed_tokens
    for first, stop in sequence.media_spans:
        if first < start + count < stop and count > 0:
            if first > start:
                return first - start
            # The picture may overrun the step's share for prompts, and the whole budget if it has the step to itself.
            return stop - start if stop - start <= step.tokens_left or not step.sequences else 0
    return count


def _first_use(unit: MediaUnit, start: int) -> int:
    """The first token from `start` on that needs the unit."""
    return next((max(start, first) for first, stop in unit.spans if stop > start or stop < 0), NO_END)


def _store_cross_keys(step: ScheduledStep, sequence: Sequence, index: int) -> None:
    unit, (key_start, padding_start) = sequence.request.prompt.media[index], sequence.cross_starts[index]
    for offset, count, first in ((0, unit.cross_keys, key_start), (unit.cross_keys, unit.padding_keys, padding_start)):
        if count:
            step.plan.cross_stores.append(CrossStore(sequence.slot, unit.digest, offset, count, first))
    sequence.stored_cross_units.add(index)


def _embed(step: ScheduledStep, unit: MediaUnit, start: int, stop: int) -> None:
    offset = 0
    for span_start, span_stop in unit.spans:
        first, last = max(start, span_start), min(stop, span_stop)
        if first < last:
            row = len(step.plan.token_ids) + first - start
            step.plan.embeddings.append(MediaEmbedding(row, unit.digest, offset + first - span_start, last - first))
        offset += span_stop - span_start
