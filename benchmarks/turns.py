"""Running one side's work in a fresh process, and timing it there. Needs Linux."""

import contextlib
import importlib
import io
import math
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


class Impatience(BaseException):
    """The work took longer than the limit."""


@dataclass
class Turn:
    """What a side is given, and what it reports.

    Attributes:
        start_up: The seconds from starting the process until the timed work could begin.
        unfinished: Whether the last of `seconds` is only how long we waited.
        plan: What both sides must agree on.
    """

    root: Path
    device: str
    limit: int = 0
    began: float = field(default_factory=time.time)
    seconds: list[float] = field(default_factory=list)
    start_up: float = math.nan
    unfinished: bool = False
    host_bytes: int = 0
    card_bytes: int = 0
    plan: Any = None

    @property
    def batch(self):
        """The plan's batch and patch, as text."""
        return self.plan and f"{self.plan[0]} × {'×'.join(map(str, self.plan[1]))}"

    def ready(self):
        """End the start-up."""
        self._wait()
        if math.isnan(self.start_up):
            self.start_up = time.time() - self.began

    @contextlib.contextmanager
    def timing(self, units=1):
        """Add the block's seconds per unit of work."""

        def give_up(*_):
            raise Impatience

        self.ready()
        signal.signal(signal.SIGALRM, give_up)
        signal.alarm(self.limit)
        began = time.perf_counter()
        try:
            yield
            self._wait()
        except Impatience:
            self.unfinished = True
        signal.alarm(0)
        self.seconds.append((time.perf_counter() - began) / units)

    def time_steps(self, step):
        """Time batches of steps. On a card they are long, so that queued data is used up."""
        calls, repeats = (40, 5) if self.device == "cuda" else (1, 3)
        for _ in range(calls):
            step()
        for _ in range(repeats):
            with self.timing(calls):
                for _ in range(calls):
                    step()

    def time_scans(self, predict, scans):
        """Time a pass over the scans but the first, which warms up."""
        with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as rest:
            predict(scans[:1], first)
            with self.timing(len(scans) - 1):
                predict(scans[1:], rest)

    def _wait(self):
        if card := _card():
            card.synchronize()


def _card():
    torch = sys.modules.get("torch")
    return torch.cuda if torch and torch.cuda.is_initialized() else None


def _work(side, name, turn, options):
    multiprocessing.set_start_method("fork", force=True)  # as in a command's own process
    for folder in ("raw", "preprocessed", "results"):
        os.environ[f"nnUNet_{folder}"] = str(turn.root / folder)
    warnings.simplefilter("ignore")
    with contextlib.redirect_stdout(io.StringIO()):
        getattr(importlib.import_module(side), name)(turn, **options)
    status = Path("/proc/self/status").read_text()
    turn.host_bytes = 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])
    turn.card_bytes += _card().max_memory_reserved() if _card() else 0
    return turn


def take(side, name, turn, /, **options):
    """Call the function `name` of the module `side`, and return the turn that it filled in."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_work, side, name, turn, options).result()
