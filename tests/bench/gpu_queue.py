"""The queue of a shared server, with stand-in GPUs: how soon a freed GPU is taken, and what waiting costs."""

import contextlib
import os
import random
import statistics
import subprocess
import time
from pathlib import Path

from harness import environment, gpus, status, wait_until
from measuring import problems, row, table

GPUS, WAITERS, HANDOVERS = 8, 200, 20
WINDOW_SECONDS = 15
MOST_SECONDS, MOST_PERCENT = 2, 1
# It notes when it starts, and then sleeps until its pipe is opened.
WORKER = 'cd "$GPUTRAIN_RUN_DIR"; mkfifo end; echo "$PWD $(date +%s.%N)" >> ../starts; cat end'


def cpu_seconds(pid):
    return sum(int((task / "schedstat").read_text().split()[0]) for task in Path(f"/proc/{pid}/task").iterdir()) / 1e9


def gpu_queue(_sides, _models):
    folder = Path("queue").resolve()
    folder.mkdir()
    (folder / "starts").touch()
    env = environment(gpus(*[{}] * GPUS))
    waiters = {}

    def starts():
        return [line.rsplit(" ", 1) for line in (folder / "starts").read_text().splitlines()]

    with contextlib.ExitStack() as stack:

        def launch():
            run = folder / str(len(waiters))
            command = ["gputrain", "run", "--wait", "--allow-login-node", "--run-dir", run, "--", "sh", "-c", WORKER]
            quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
            waiters[run] = stack.enter_context(subprocess.Popen(command, env=env, **quiet))
            stack.callback(waiters[run].terminate)
            return run

        for _ in range(GPUS):
            launch()
        wait_until(lambda: len(starts()) == GPUS)
        queued = [launch() for _ in range(WAITERS)]
        wait_until(lambda: all(status(run).get("state") == "queued" for run in queued), pause=0.5)

        def costs_during(work):
            began, before = time.monotonic(), {run: cpu_seconds(waiters[run].pid) for run in queued}
            work()
            seconds = time.monotonic() - began
            still = [run for run in queued if status(run)["state"] == "queued"]
            return [100 * (cpu_seconds(waiters[run].pid) - before[run]) / seconds for run in still]

        delays, pauses = [], random.Random(0)

        def hand_over():
            for turn in range(HANDOVERS):
                time.sleep(pauses.random())
                freed = time.time()
                os.close(os.open(Path(starts()[turn][0], "end"), os.O_WRONLY))
                delays.append(float(wait_until(lambda at=GPUS + turn: starts()[at:])[0][1]) - freed)
                launch()

        at_rest = costs_during(lambda: time.sleep(WINDOW_SECONDS))
        moving = costs_during(hand_over)
        for launcher in waiters.values():
            launcher.terminate()

    table(f"{GPUS} GPUs and {WAITERS} waiters", "Median", "Highest")
    for name, values, unit, most in (
        ("From the end of one program to the start of the next", delays, " s", MOST_SECONDS),
        ("Share of a core for each waiter, while no run ends", at_rest, "%", MOST_PERCENT),
        ("The same while runs end one after another", moving, "%", MOST_PERCENT),
    ):
        row(name, f"{statistics.median(values):.2f}{unit}", f"{max(values):.2f}{unit}")
        if max(values) >= most:
            problems.append(f"queue: {name}: {max(values):.2f}{unit}, which is not under {most}{unit}")
