"""Kill, interrupt and restart workers that read, write and save one store, and check all they read.

It uses the GPU where there is one, and its status is 1 after any wrong row, false edge, error, hang
or leak. The seed fixes the data and each worker's choices, but not when the signals land.
"""

import argparse
import collections
import json
import math
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from multiprocessing import resource_tracker
from pathlib import Path

import numpy as np
import soak_checks
import soak_worker
import torch
from soak_checks import Fault, Holdings, Ledger
from soak_worker import COUNTS, SAVED, STEPS

import featstore as fs

TICK = 0.005  # seconds
INTERRUPTS_PER_SECOND = 100  # sent to each worker
LIFE = 2  # a worker's mean time at work, as a multiple of what its start took
MOST_FAULTS = 6


class Slot:
    """A place for one worker after another. The first is never killed, so slow leaks add up."""

    def __init__(self, soak: "Soak", index: int) -> None:
        self.soak, self.index, self.line, self.lives = soak, index, soak.board[index], 0
        self.start()

    def start(self) -> None:
        soak, line = self.soak, self.line
        line["ready"], line["doing"], line["asked"] = 0, -1, -1
        seed = [soak.args.seed, self.index, self.lives]
        self.process = multiprocessing.get_context("spawn").Process(
            target=soak_worker.main, args=(soak.store, soak.folder, self.index, seed, soak.device)
        )
        self.process.start()
        self.lives += 1
        self.born = self.heard = time.monotonic()
        self.beats, self.doom = int(line["beats"]), None
        soak.counts["workers started"] += 1

    def end(self) -> None:
        self.process.kill()
        self.process.join()
        self.process.close()
        self.process = None

    def tend(self) -> None:
        soak, now, pid = self.soak, time.monotonic(), self.process.pid
        if self.line["beats"] != self.beats:
            self.beats, self.heard = int(self.line["beats"]), now
        if (code := self.process.exitcode) is not None:
            if code or not self.line["stop"]:
                told = soak.folder / f"fault-{pid}"
                cause = told.read_text() if told.exists() else f"it ended with status {code}"
                soak.fault(f"worker {self.index}: {cause}")
        elif now - self.heard > soak.args.patience * (1 if self.line["ready"] else 2):
            soak.fault(f"worker {self.index} hangs: no step for {now - self.heard:.0f} s")
            os.kill(pid, signal.SIGUSR1)  # it prints the stacks of its threads
            time.sleep(1)
        elif not self.line["ready"] or self.line["stop"]:
            return
        elif self.is_due(now):
            doing = int(self.line["doing"])
            self.process.kill()
            soak.counts[f"killed in {list(STEPS)[doing] if doing >= 0 else 'a check'}"] += 1
        else:
            if soak.random.random() < INTERRUPTS_PER_SECOND * TICK:
                os.kill(pid, signal.SIGINT)
            return
        self.end()
        if not self.line["stop"]:
            self.start()

    def is_due(self, now: float) -> bool:
        """For its last second it repeats one step, so that kills meet the rare steps too."""
        draw, line = self.soak.random, self.line
        if self.doom is None:
            life = (now - self.born) * LIFE * draw.uniform(0.2, 1.8)
            self.doom = now + life if self.index else math.inf
        if line["asked"] < 0 and now > self.doom - 1:
            line["asked"] = list(STEPS).index(draw.choice([*STEPS, *["write", "save"] * 3]))
        return now > self.doom and line["doing"] == line["asked"]


class Soak:
    def __init__(self, args: argparse.Namespace, folder: Path, device: str) -> None:
        self.args, self.folder, self.device = args, folder, device
        self.random, self.counts, self.faults = random.Random(args.seed), collections.Counter(), []
        self.store = soak_checks.build(folder, args.nodes, args.seed)
        self.store.save(folder / SAVED)
        lines = np.zeros(args.workers, soak_worker.LINE)
        self.board = soak_checks.shared_array(folder, "board", lines)
        self.begun = time.monotonic()

    def fault(self, text: str) -> None:
        self.faults.append(f"at {time.monotonic() - self.begun:.0f} s, {text}")
        print(f"FAULT {self.faults[-1]}", flush=True)

    def run(self) -> None:
        resource_tracker.ensure_running()  # a child process that multiprocessing keeps
        holdings, slots = Holdings(self.folder, self.device != "cpu"), []
        try:
            slots.extend(Slot(self, index) for index in range(self.args.workers))
            while running := [slot for slot in slots if slot.process]:
                late = time.monotonic() > self.begun + self.args.seconds
                self.board["stop"] = late or len(self.faults) >= MOST_FAULTS
                for slot in running:
                    slot.tend()
                time.sleep(TICK)
        finally:
            for slot in slots:
                if slot.process:
                    slot.end()
        self.counts.update({name: int(self.board[name].sum()) for name in COUNTS})
        try:
            self.check_remains()
            holdings.check()
        except (Fault, OSError, ValueError) as error:
            self.fault(f"afterwards: {error}")

    def check_remains(self) -> None:
        for path in self.folder.glob("*.fs"):
            self.store.save(path)  # this clears up after those that were killed
            soak_checks.check_files(path)
        with fs.open(self.folder / SAVED) as opened:
            for name, view in opened.items():
                ledger = Ledger(self.folder, name)
                ledger.check(np.arange(len(view)), view[:], ledger.done, "the last save")
        needed = ["batches checked", "leak checks", *["cache hits"] * (self.device != "cpu")]
        for name in needed:
            soak_checks.require(self.counts[name], f"there were no {name}")

    def report(self) -> None:
        for name, count in sorted(self.counts.items()):
            print(f"{name:32}{count:>16,}")
        texts = [path.read_text() for path in self.folder.glob("growth-*")]
        growths = [json.loads(text) for text in texts if text]
        for name in growths[0] if growths else ():
            print(f"{'most growth in ' + name:36}{max(own[name] for own in growths):>12,}")
        print(*self.faults, f"{len(self.faults)} faults", sep="\n")


def main() -> int:
    on_gpu = torch.cuda.device_count() > 0
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=180 if on_gpu else 600)
    parser.add_argument("--workers", type=int, default=6 if on_gpu else 3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--nodes", type=int, default=300_000 if on_gpu else 20_000)
    parser.add_argument("--patience", type=float, default=60, help="seconds that count as a hang")
    args = parser.parse_args()
    if args.workers < 2 or args.nodes < 2000 or args.seed < 0:
        parser.error("it needs 2 or more workers, 2,000 or more nodes, and a seed of 0 or more")
    device = "cuda:0" if on_gpu else "cpu"
    print(f"{args.workers} workers on {device} for {args.seconds:g} s", flush=True)
    with tempfile.TemporaryDirectory(prefix="featstore-soak-") as folder:
        soak = Soak(args, Path(folder).resolve(), device)
        soak.run()
        soak.report()
    return 1 if soak.faults else 0


if __name__ == "__main__":
    sys.exit(main())
