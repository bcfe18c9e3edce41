"""Training networks to their end, side by side, with reports and checkpoints on the way."""

import logging
import signal
import statistics
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter

import torch
from torch import Tensor

from ibunet import devices
from ibunet.progress import OnProgress, Progress, clock
from ibunet.training.trainee import Trainee

log = logging.getLogger(__name__)
CHECKPOINT_SECONDS = 30.0
_SAVES_APART = 50  # at least so many times as long as a save takes
_REPORT_SECONDS = 0.25  # the host waits for the device no more often than this
_TIMED_ROUNDS, _TIMED_SECONDS = 4, 10  # either is enough to announce the expected time


def run(trainees: Sequence[Trainee], task: str, progress: OnProgress, networks_left: int) -> None:
    """Train these networks, after which `networks_left` more will follow."""
    next_save, announced, active = perf_counter() + CHECKPOINT_SECONDS, False, list(trainees)
    team = trainees[0].step.team
    with _deferred_signals() as stop:
        while active := _unfinished(active):
            _take_round(active)
            first, pace = active[0], active[0].pace
            done, total = sum(t.done for t in trainees), sum(t.total for t in trainees)
            left = (total - done) * pace
            if not announced and (
                len(first.paces) >= _TIMED_ROUNDS or first.seconds > _TIMED_SECONDS
            ):
                announced = True
                everything = left + networks_left * first.total * pace
                log.info("%s: %d steps; expect about %s more.", task, total, clock(everything))
            progress(Progress(task, done, total, statistics.mean(t.loss for t in active), left))
            if team.most((began := perf_counter()) >= next_save or stop.is_set()):
                for trainee in active:
                    team.once(trainee.save)
                if team.most(stop.is_set()):
                    stop.set()
                    log.info("Stopped at step %d. The same command resumes.", done)
                    break
                next_save = began + max(CHECKPOINT_SECONDS, _SAVES_APART * (perf_counter() - began))


def _unfinished(trainees: Sequence[Trainee]) -> list[Trainee]:
    """Finish those that have taken their steps, and return the others."""
    for trainee in trainees:
        if trainee.done >= trainee.total:
            trainee.step.team.once(trainee.finish)
    return [trainee for trainee in trainees if trainee.done < trainee.total]


def _take_round(trainees: Sequence[Trainee]) -> None:
    """Take a few steps of each, in turn and without waiting for the device; then record them."""
    began, totals = perf_counter(), [trainee.total for trainee in trainees]
    count = min(
        min(total - t.done, max(1, int(_REPORT_SECONDS / len(trainees) / t.pace)) if t.paces else 1)
        for t, total in zip(trainees, totals, strict=True)
    )
    results: list[list[Tensor]] = [[] for _ in trainees]
    with devices.lanes([trainee.step.stream for trainee in trainees]) as lanes:
        for ahead in range(count):
            for trainee, total, lane, rows in zip(trainees, totals, lanes, results, strict=True):
                number = trainee.done + ahead
                with lane:
                    rows.append(trainee.step(number, trainee.settings.recipe.rate(number, total)))
    stacked = [torch.stack(rows).cpu() for rows in results]
    # Rounds and timed runs follow from the pace, so a team needs one pace.
    pace = trainees[0].step.team.most((perf_counter() - began) / (count * len(trainees)))
    for trainee, table in zip(trainees, stacked, strict=True):
        trainee.record(table, pace)


@contextmanager
def _deferred_signals() -> Iterator[threading.Event]:
    """Hold Ctrl-C and SIGTERM until the block ends, so that it can save. A second acts at once."""
    stop, caught = threading.Event(), []
    in_main = threading.current_thread() is threading.main_thread()
    handlers = {
        number: handler
        for number in (signal.SIGINT, signal.SIGTERM)
        if in_main and (handler := signal.getsignal(number)) not in (None, signal.SIG_IGN)
    }

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def hold(number: int, _: object) -> None:
        caught.append(number)
        stop.set()
        restore()

    for number in handlers:
        signal.signal(number, hold)
    try:
        yield stop
    finally:
        restore()
    if caught:
        signal.raise_signal(caught[0])
    if stop.is_set():  # the program's own handler returned, or another process got the signal
        raise KeyboardInterrupt
