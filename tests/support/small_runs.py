"""Runs of a script that needs no PyTorch, for the tests of show, rerun and clean."""

import shutil
from pathlib import Path

from harness import ROOT, run

SCRIPT = """
import json, os, sys, time
import gputrain

VERSION = "first"
here = gputrain.run_directory()
latest = gputrain.latest_checkpoint()
done = int((latest / "step").read_text()) if latest else 0
print("started", json.dumps({"arguments": sys.argv[1:], "from": done, "version": VERSION, "folder": os.getcwd()}))
for step in range(done + 1, 5):
    gputrain.log(step, val_loss=[0.5, 0.25, 0.375, 0.4][step - 1] if "--best-early" in sys.argv else 1 / step)
    with gputrain.checkpoint(step, keep=4) as folder:
        (folder / "step").write_text(str(step))
        (folder / "weights").write_bytes(os.urandom(100_000))
    if step == 3 and os.path.exists("fail"):
        raise ValueError("the data has a \\x1b[2Jhole")
while os.path.exists("hold"):
    time.sleep(0.05)
"""


def script_run(folder, *arguments, options=(), **more):
    Path("t.py").write_text(SCRIPT)
    run("gputrain", "run", "--run-dir", folder, *options, "--", "python", "t.py", *arguments, **more)
    return Path(folder)


def failed_run(folder, *arguments, **more):
    Path("fail").touch()
    script_run(folder, *arguments, code=1, **more)
    Path("fail").unlink()
    return Path(folder)


def fixture(name, to):
    return Path(shutil.copytree(ROOT / "tests/fixtures" / name, to))


def steps(folder):
    return sorted(int(path.name[5:]) for path in Path(folder).glob("checkpoints/step-*"))


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}
