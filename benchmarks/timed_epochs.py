"""`python -m uvit.pretrain`, an epoch at a time: it waits for a line on stdin, and answers with the CPU seconds taken.

An epoch holds its augmentation, steps, evaluation and any checkpoint. It runs the checkout that PYTHONPATH names.
"""

import runpy
import sys
import time
from typing import Any

from uvit.training import loop

answers, sys.stdout = sys.stdout, sys.stderr
train = loop.train


def wait_for_a_turn(answer: object) -> float:
    print(answer, file=answers, flush=True)
    if not sys.stdin.readline():
        sys.exit()
    return time.process_time()


def train_in_turns(name: str, trainer: Any, checkpoints: Any, evaluate: Any) -> Any:
    start = wait_for_a_turn("ready")

    def evaluate_and_wait() -> Any:
        nonlocal start
        scores = evaluate()
        start = wait_for_a_turn(f"{time.process_time() - start} {scores['top1']}")
        return scores

    return train(name, trainer, checkpoints, evaluate_and_wait)


loop.train = train_in_turns
runpy.run_module("uvit.pretrain", run_name="__main__")
