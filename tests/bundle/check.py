"""Tests and measures gputrain on this machine's GPU.

  check                     the tests and the benchmark
  check tests [ARGS...]     the GPU tests, where a skip is a failure; ARGS go to pytest
  check bench [ARGS...]     the benchmark against PyTorch; ARGS go to it, as in: --models cnn --budget 900
  check language [ARGS...]  the benchmark of gputrain-finetune against PEFT, with random weights
  check exec CMD...         any command, with the bundle's programs and Python packages at hand

The options below come before the part. PYTHON names the Python 3.12 that has PyTorch, if it is not on PATH.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from pathlib import Path
from xml.etree import ElementTree

HERE = Path(__file__).resolve().parent
BUNDLE = json.loads((HERE / "bundle.json").read_text())
BENCH_SECONDS = 460
NEED_NO_GPU = {"--collect-only", "--rehearse", "--help"}


class Unfit(Exception):
    """This machine cannot run the check: what was found, and what to do."""


def set_up(prefix):
    """Joins the programs with this machine's PyTorch in `prefix`, since the bundle's own folder may be read-only."""
    torch = Path(importlib.util.find_spec("torch").origin).parent
    version = runpy.run_path(torch / "version.py")["__version__"]
    if version != BUNDLE["torch"]:
        raise Unfit(
            f"the programs are built for PyTorch {BUNDLE['torch']}, but {torch} is {version}",
            "name a Python that has that version with PYTHON=, or use `./dev test -m gpu` in a checkout",
        )
    for name in ("bin", "lib", "share"):
        shutil.copytree(HERE / name, prefix / name)
    (prefix / "torch").symlink_to(torch)
    for name in ("python", "python3"):  # a link to a venv's Python would lose the venv
        (prefix / "bin" / name).write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
        (prefix / "bin" / name).chmod(0o755)
    # PyTorch's own folder is named too, since it may be under HOME, which the tests change.
    packages = [str(HERE / "python"), os.environ.get("PYTHONPATH"), str(torch.parent)]
    os.environ.update(
        GPUTRAIN_BUILD=str(prefix),
        PATH=f"{prefix / 'bin'}:{os.environ.get('PATH', os.defpath)}",
        PYTHONPATH=":".join(filter(None, packages)),
        PYTHONUNBUFFERED="1",
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
    )


def ask(*command):
    remedy = "it needs glibc 2.28, the wheel's own dependencies, and a TMPDIR where programs may run"
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=120)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unfit(f"`{' '.join(command)}` does not run: {error}", remedy) from error
    if answer.returncode != 0:
        raise Unfit(f"`{' '.join(command)}` fails: {answer.stderr.strip()}", remedy)
    return answer.stdout.strip()


def describe_machine(needs_gpu):
    gpus = json.loads(ask("gputrain", "gpus", "--json"))
    if needs_gpu and not gpus:
        raise Unfit("this machine has no NVIDIA GPU, or no driver", "run it where `nvidia-smi` lists a GPU")
    if needs_gpu and not any(gpu["free"] for gpu in gpus):
        reasons = "; ".join(f"GPU {gpu['index']} {gpu['reason']}" for gpu in gpus)
        raise Unfit(f"no GPU is free ({reasons})", "wait for one: the check never shares a GPU")
    return {
        "version": ask("gputrain-train", "--version"),
        "gpus": [gpu["name"] for gpu in gpus],
        "cpus": len(os.sched_getaffinity(0)),
        "rehearsal": not needs_gpu or bool(os.environ.get("GPUTRAIN_ACCELERATOR")),
    }


def run_logged(command, log, limit):
    """Shows the output and keeps it. At the limit the command is interrupted, so that it still gives its summary."""
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with log.open("wb", buffering=0) as file, subprocess.Popen(command, cwd=HERE, **streams) as process:
        timer = threading.Timer(limit or threading.TIMEOUT_MAX, process.send_signal, [signal.SIGINT])
        timer.daemon = True
        timer.start()
        while chunk := process.stdout.read1():
            file.write(chunk)
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()
        timer.cancel()
    return process.returncode


def tests(options, scratch):
    report = options.results / "tests.xml"
    report.unlink(missing_ok=True)
    files = sorted(str(file.relative_to(HERE)) for file in HERE.glob("tests/e2e/test_gpu*.py"))
    pytest = [sys.executable, "-m", "pytest", "-p", "xdist.plugin", "--verbose", "--durations=10", "-m", "gpu"]
    places = [f"--junit-xml={report}", f"--basetemp={scratch / 'tests'}"]
    code = run_logged([*pytest, *places, *files, *options.arguments], options.results / "tests.log", options.time_limit)
    suite = ElementTree.parse(report).find("testsuite").attrib if report.exists() else {}
    counts = {name: int(suite.get(name, 0)) for name in ("tests", "failures", "errors", "skipped")}
    return {"passed": code == 0 and counts["skipped"] == 0, "exit_code": code, **counts}


def bench(options, scratch):
    logs = scratch / "bench-logs"
    gpus = [] if "--rehearse" in options.arguments else ["--gpus=1"]
    length = [f"--budget={options.time_limit or BENCH_SECONDS}", "--repeats=3", "--seconds=1"]
    command = [sys.executable, "tests/bench/bench.py", "speed", *gpus, *length, f"--logs={logs}", *options.arguments]
    code = run_logged(command, options.results / "bench.log", None)
    with tarfile.open(options.results / "bench-logs.tar.gz", "w:gz") as archive, contextlib.suppress(FileNotFoundError):
        archive.add(logs, logs.name)
        print(f"check: each side's output is kept in {archive.name}")
    return {"passed": code == 0, "exit_code": code}


def language(options, scratch):
    gpus = [] if "--rehearse" in options.arguments else ["--gpus=1"]
    command = [sys.executable, "tests/bench/bench.py", "language", *gpus, "--repeats=3", f"--logs={scratch / 'logs'}"]
    code = run_logged([*command, *options.arguments], options.results / "language.log", options.time_limit)
    return {"passed": code == 0, "exit_code": code}


def run_parts(options, scratch):
    """result.json has an entry for each part, so the parts may be run one at a time into the same folder."""
    parts = [part for part in (tests, bench, language) if options.part == part.__name__] or [tests, bench]
    options.results.mkdir(parents=True, exist_ok=True)
    file = options.results / "result.json"
    results = json.loads(file.read_text()) if file.exists() else {}

    def record(part, facts):
        results[part.__name__] = {**facts, **BUNDLE, "arguments": options.arguments}
        file.write_text(json.dumps(results, indent=2) + "\n")

    for part in parts:
        record(part, {"passed": False, "reason": "it did not finish"})
    try:
        set_up(scratch / "gputrain")
        machine = describe_machine(needs_gpu=not NEED_NO_GPU & set(options.arguments))
    except Unfit as error:
        for part in parts:
            record(part, {"passed": False, "reason": error.args[0]})
        raise
    for part in parts:
        began = time.monotonic()
        outcome = part(options, scratch)
        record(part, {**outcome, "seconds": round(time.monotonic() - began), **machine})
    for part in parts:
        result = results[part.__name__]
        verdict = ("passed" if result["passed"] else "FAILED") + (" as a rehearsal" if result["rehearsal"] else "")
        skips = f", with {result['skipped']} skipped" if result.get("skipped") else ""
        print(f"check: {part.__name__} {verdict} in {result['seconds']} s{skips}")
    print(f"check: the logs and result.json are in {options.results}")
    return 0 if all(results[part.__name__]["passed"] for part in parts) else 1


def main():
    parser = argparse.ArgumentParser("check", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--results", type=Path, default="gpu-check-results", metavar="FOLDER", help="(%(default)s)")
    limits = f"for each part (none for the tests, and {BENCH_SECONDS} for the benchmark)"
    parser.add_argument("--time-limit", type=float, metavar="SECONDS", help=limits)
    parser.add_argument("part", nargs="?", choices=["tests", "bench", "language", "exec"])
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="ARGS")
    options = parser.parse_args()
    options.results = options.results.resolve()
    if options.part == "exec" and not options.arguments:
        parser.error("exec needs a command, as in: check exec gputrain doctor")
    try:
        with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as scratch:
            if options.part != "exec":
                return run_parts(options, Path(scratch))
            set_up(Path(scratch, "gputrain"))
            return subprocess.call(options.arguments)
    except Unfit as error:
        print("check: {}\n  {}".format(*error.args), file=sys.stderr)
    except OSError as error:
        print(f"check: {error}\n  see that it exists, and that --results and TMPDIR can be written", file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main())
