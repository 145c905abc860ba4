"""Breaks workers on purpose. A test puts this folder on PYTHONPATH, and a request's seed or text sets a fault off."""

import os
import signal
import sys
import time
from pathlib import Path

KILLS, NEVER_FITS, FITS_IN_SMALL_STEPS, GIVES_NAN, HANGS_ONCE, IS_SLOW, FREEZES_ONCE = range(666_001, 666_008)
BREAKS_THE_DEVICE_ONCE = 666_008
HANGS_A_FOLLOWER_ONCE = 666_020
POISON_TEXT = "this kills the worker"
SLOW_STEPS_MARK = "slow-steps"  # While this file is in the folder FAULT_MARKS, every step waits.
FAILS_TO_START_MARK = "fails-to-start"  # While this one is, no engine starts.
HANGS_AT_START_MARK = "hangs-at-start"  # The next detok to start takes this one away, and hangs.


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def is_first_time(name):
    mark = Path(os.environ["FAULT_MARKS"], name)
    if first := not mark.exists():
        mark.touch()
    return first


def break_engine():
    import ctypes

    import torch

    from baton_engine.running.runner import ModelRunner
    from baton_engine.running.sampler import Sampler

    submit, sample, seed_of, step = ModelRunner.submit, Sampler.sample, {}, {}

    def faulty_submit(runner, plan):
        seed_of.update((new.slot, new.sampling.seed) for new in plan.new_sequences)
        step.update(plan=plan, seeds={seed_of[slot] for slot in plan.slots}, runner=runner)
        is_follower = "BATON_GROUP_INDEX" in os.environ
        if is_follower and HANGS_A_FOLLOWER_ONCE in step["seeds"] and max(plan.starts) > 60 and is_first_time("rank"):
            time.sleep(3600)
        if Path(os.environ["FAULT_MARKS"], SLOW_STEPS_MARK).exists():
            time.sleep(0.05)
        return submit(runner, plan)

    # The faults strike late in a step, when its KV has been written.
    def faulty_sample(sampler, out, logits, draws):
        seeds, drawing = step["seeds"], [seed_of[slot] for slot in draws.slots]
        late = {seed for seed, index in zip(drawing, draws.indices, strict=True) if index >= 10}
        if KILLS in late:
            die()
        if NEVER_FITS in late or (FITS_IN_SMALL_STEPS in seeds and len(step["plan"].token_ids) > 3):
            torch.empty(1 << 60, dtype=torch.uint8)
        if GIVES_NAN in late:
            logits[drawing.index(GIVES_NAN), 5] = torch.nan
        if BREAKS_THE_DEVICE_ONCE in late and is_first_time("device"):
            raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")
        if HANGS_ONCE in late and is_first_time("hang"):
            time.sleep(3600)
        if FREEZES_ONCE in late and is_first_time("freeze"):
            ctypes.PyDLL(None).sleep(3600)  # keeps the GIL
        if IS_SLOW in late:
            for _ in range(70):
                time.sleep(0.1)
                step["runner"]._on_progress()
        sample(sampler, out, logits, draws)

    ModelRunner.submit, Sampler.sample = faulty_submit, faulty_sample


def break_calls(owner, name):
    original = getattr(owner, name)

    def faulty(*arguments):
        if POISON_TEXT in repr(arguments[1:]):
            die()
        return original(*arguments)

    setattr(owner, name, faulty)


if __name__ == "sitecustomize":
    if sys.orig_argv[-1] == "engine":
        if Path(os.environ["FAULT_MARKS"], FAILS_TO_START_MARK).exists():
            die()
        break_engine()
    elif sys.orig_argv[-1] == "preprocess":
        from baton_preprocess.chat.template import TemplateEncoder

        break_calls(TemplateEncoder, "encode")
    elif sys.orig_argv[-1] == "detok":
        from baton_detok.detokenizer import Detokenizer

        if (mark := Path(os.environ["FAULT_MARKS"], HANGS_AT_START_MARK)).exists():
            mark.unlink()
            time.sleep(3600)
        break_calls(Detokenizer, "run")
    elif "serve" in sys.orig_argv and os.environ.get("FAULT_NO_ROOM_FOR_TWO"):
        from baton_cli import memory_plan

        memory_plan.fit_twice = lambda models: False
