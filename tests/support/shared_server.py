"""A server with stand-in GPUs, on which real Unix users start runs."""

import contextlib
import json
import os
import shutil
import sys
from pathlib import Path

from harness import BUILD, ROOT, gpus, need, run, started, status, wait_until
from manual import Shell

from slurm import STUDENT, as_user, public_folder

# Writes the name of its run to `order`, and works until the file NAME.end exists. It saves on SIGUSR1.
WORKER = """#!/bin/sh
name=${GPUTRAIN_RUN_DIR##*/}
trap 'exit 75' USR1
[ $RANK = 0 ] && echo $name >> order
until [ -e $name.end ]; do sleep 0.1; done
"""
# Both take their time until the file `night` appears beside the users' homes.
DAY_SCRIPT = """import argparse, math, os, sys, time
import gputrain

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float)
lr = parser.parse_args().lr
folder = gputrain.latest_checkpoint()
for step in range(int((folder / "step").read_text()) + 1 if folder else 1, 601):
    time.sleep(0 if os.path.exists("../night") else 0.5)
    gputrain.log(step, val_loss=abs(math.log10(lr) + 2) / 10 + 60 / (step + 60))
    stop = gputrain.should_stop(step, 600)
    if stop or step % 300 == 0:
        with gputrain.checkpoint(step) as folder:
            (folder / "step").write_text(str(step))
            (folder / "weights").write_bytes(bytes(10**6))
    if stop:
        sys.exit(gputrain.EXIT_STOPPED)
"""
NIGHT_SCRIPT = """import os, time
while not os.path.exists("../night"):
    time.sleep(0.2)
"""


class Server:
    def __init__(self, stack, *cards):
        need(os.geteuid() == 0, "root, to be several users")
        self.stack, self.folder = stack, public_folder()
        stack.callback(shutil.rmtree, self.folder)
        stack.callback(self.remove_tickets)
        self.folder.chmod(0o1777)
        os.chdir(self.folder)
        # The launcher alone is all that these users need.
        Path("bin").mkdir()
        shutil.copy(BUILD / "bin/gputrain", "bin")
        self.env = {
            **gpus(*cards),
            "LD_LIBRARY_PATH": shutil.copytree(BUILD / "nvml-stand-in", self.folder / "nvml"),
            "PATH": f"{self.folder}/bin:/usr/bin:/bin",
        }
        self.inside = []
        self.uuids = [card["uuid"] for card in json.loads(Path("gpus.json").read_text())["gpus"]]
        for name, text, mode in (("worker", WORKER, 0o755), ("order", "", 0o666)):
            Path(name).write_text(text)
            Path(name).chmod(mode)

    def command(self, user, *words):
        return [*as_user(user), "env", f"HOME={self.folder}/home{user}", *words]

    def log_in(self, homes):
        """A terminal for each named account, which only those terminals know. `homes` has each one's files."""
        shutil.copytree(ROOT / "lib/python", "share/gputrain/python")
        accounts = dict(enumerate(homes, STUDENT))
        lines = [f"{name}:x:{user}:65534::{self.folder / name}:/bin/bash\n" for user, name in accounts.items()]
        Path("passwd").write_text("".join(lines))
        self.inside = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/passwd && exec "$@"']
        self.inside.append(self.folder / "passwd")
        shells = []
        for user, name in accounts.items():
            home = self.folder / name
            home.mkdir()
            os.chown(home, user, -1)
            for file, text in homes[name].items():
                (home / file).write_text(text)
            env = {**self.env, "HOME": home, "PATH": f"{self.env['PATH']}:{Path(sys.executable).resolve().parent}"}
            start = [*self.inside, *as_user(user), "env", f"--chdir={home}"]
            # A detached run would outlive a test that fails.
            for folder in ("runs", "runs/lr"):
                self.stack.callback(run, *start, "gputrain", "stop", "--wait", folder, env=env, code=None)
            shells.append(self.stack.enter_context(Shell(*start, "bash", "--norc", env=env)))
        return shells

    def run(self, user, *words, code=0):
        return run(*self.command(user, "gputrain", *words), env=self.env, code=code)

    def start(self, user, name, *options, state="running", program=("./worker",)):
        """Starts a run that waits for its turn, and returns when it is working, or is queued."""
        words = ["gputrain", "run", "--wait", "--run-dir", name, *options, "--", *program]
        process = self.stack.enter_context(started(*self.command(user, *words), env=self.env))
        if state == "running":
            wait_until(lambda: name in self.order())
        elif state:
            self.wait_for(name, state)
        return process

    def wait_for(self, name, state):
        wait_until(lambda: status(name).get("state") == state)

    def order(self):
        return Path("order").read_text().split()

    def end(self, name):
        Path(f"{name}.end").touch()
        self.wait_for(name, "finished")

    def next_after(self, name):
        """Ends a run, and gives the name of the next to start."""
        count = len(self.order())
        self.end(name)
        return wait_until(lambda: self.order()[count:])[0]

    def cards(self):
        return json.loads(run(*self.inside, "gputrain", "gpus", "--json", env=self.env).stdout)

    def queue(self):
        places = json.loads(run("gputrain", "gpus", "--queue", "--json", env=self.env).stdout)
        return [place["name"] for place in places]

    def tickets(self):
        found = []
        for file in Path("/dev/shm").glob("gputrain-ticket-*"):
            with contextlib.suppress(OSError):
                if file.is_file() and any(f'"{uuid}"'.encode() in file.read_bytes() for uuid in self.uuids):
                    found.append(file)
        return found

    def remove_tickets(self):
        for file in self.tickets():
            file.unlink(missing_ok=True)
