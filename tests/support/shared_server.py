"""A server with stand-in GPUs, on which real Unix users start runs."""

import contextlib
import json
import os
import shutil
from pathlib import Path

from harness import BUILD, gpus, need, run, started, status, wait_until

from slurm import as_user, public_folder

# Writes the name of its run to `order`, and works until the file NAME.end exists. It saves on SIGUSR1.
WORKER = """#!/bin/sh
name=${GPUTRAIN_RUN_DIR##*/}
trap 'exit 75' USR1
[ $RANK = 0 ] && echo $name >> order
until [ -e $name.end ]; do sleep 0.1; done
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
        self.uuids = [card["uuid"] for card in json.loads(Path("gpus.json").read_text())["gpus"]]
        for name, text, mode in (("worker", WORKER, 0o755), ("order", "", 0o666)):
            Path(name).write_text(text)
            Path(name).chmod(mode)

    def command(self, user, *words):
        return [*as_user(user), "env", f"HOME={self.folder}/home{user}", *words]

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
        return json.loads(run("gputrain", "gpus", "--json", env=self.env).stdout)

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
