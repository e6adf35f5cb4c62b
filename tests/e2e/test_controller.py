"""Nothing that a reader, a hook, a disk or the program does can hold up the controller."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from harness import descendants, gpus, need, read_json, run, started, status, wait_until
from selection import mostly_waits

from slurm import frozen

LAUNCH = ["gputrain", "run", "--run-dir", "run"]


@pytest.mark.parametrize(
    "data", [b"one\x1f\ntwo\x1f\n", b"a,b\r\nc\rd\n", b"no end", b"x" * 959 + b"\x1f" * 2000 + b"\n"]
)
def test_standard_output_and_its_log_are_unchanged(data):
    Path("data").write_bytes(data)
    assert subprocess.run([*LAUNCH, "--", "cat", "data"], capture_output=True, check=True).stdout == data
    assert Path("run/logs/rank-0.log").read_bytes() == data


def test_a_reader_that_has_stopped_holds_up_neither_a_stop_nor_the_hook():
    program = ["sh", "-c", "seq 100000; touch printed; sleep 200"]
    with started(*LAUNCH, "--on-stop", "touch hook", "--", *program, stdout=subprocess.PIPE) as launcher:
        wait_until(Path("printed").exists)
        run("gputrain", "stop", "run")
        launcher.wait(60)
    assert status("run")["state"] == "stopped" and Path("hook").exists()
    assert Path("run/logs/rank-0.log").read_text().split() == [str(number) for number in range(1, 100001)]


def test_a_reader_that_is_late_gets_all_the_output():
    with started(*LAUNCH, "--", "seq", 100000, stdout=subprocess.PIPE) as launcher:
        wait_until(lambda: status("run").get("state") == "finished")
        time.sleep(3)
        assert launcher.stdout.read().split()[-1] == b"100000" and launcher.wait(60) == 0


@pytest.mark.slow
@mostly_waits
def test_output_that_nobody_reads_is_dropped_with_a_notice_and_kept_in_the_log():
    program = ["python", "-c", "for _ in range(15000): print('x' * 899)"]
    with started(*LAUNCH, "--", *program, stdout=subprocess.PIPE) as launcher:
        wait_until(lambda: status("run").get("state") == "finished")
        assert len(launcher.stdout.read()) < 15000 * 900 and launcher.wait(60) == 0
    assert "bytes of output are left out" in launcher.log.read_text()
    assert Path("run/logs/rank-0.log").stat().st_size == 15000 * 900


@pytest.mark.slow
@mostly_waits
def test_a_deadline_ends_a_program_that_ignores_it():
    program = ["sh", "-c", "trap '' TERM; sleep 300"]
    log = run(*LAUNCH, "--deadline", "5s", "--on-stop", "touch hook", "--", *program, code=137, timeout=90).stderr
    assert "so it is killed" in log and Path("hook").exists() and "the deadline" in status("run")["reason"]


def test_a_hook_can_have_the_run_s_gpu_and_can_be_interrupted():
    hook = "gputrain run --gpus 1 --run-dir next -- true && sleep 200"
    with started(*LAUNCH, "--gpus", 1, "--on-finish", hook, "--", "true", env=gpus({})) as launcher:
        wait_until(lambda: any(words[0] == "sleep" for words in descendants(launcher.pid).values()), timeout=30)
        left = list(descendants(launcher.pid))
        launcher.send_signal(signal.SIGTERM)
        assert launcher.wait(30) == 0
    assert status("next")["state"] == "finished" and not any(Path(f"/proc/{pid}").exists() for pid in left)


def test_stop_works_on_a_full_disk():
    need(os.geteuid() == 0, "root, for a small disk")
    script = """mount -t tmpfs -o size=1m none disk || exit
        gputrain run --run-dir disk/run -- sh -c 'touch begun; sleep 200' &
        until [ -e begun ]; do sleep 0.1; done
        cat /dev/zero > disk/filler; gputrain stop disk/run && wait"""
    Path("disk").mkdir()
    assert "will get SIGTERM" in run("unshare", "--mount", "sh", "-c", script, timeout=60).stderr


def test_status_lists_all_runs_although_one_cannot_be_read():
    for name in ("good", "bad"):
        run("gputrain", "run", "--run-dir", name, "--", "true")
    Path("bad/checkpoints").touch()
    rows = {row["name"]: row for row in json.loads(run("gputrain", "status", "--json").stdout)}
    assert rows["good"]["state"] == "finished" and "cannot be listed" in rows["bad"]["reason"]


@pytest.mark.slow
@mostly_waits
def test_time_spent_suspended_is_not_taken_for_the_length_of_a_save():
    script = """
import sys, time, gputrain
gputrain.latest_checkpoint()
time.sleep(1)
with gputrain.checkpoint(1) as folder:
    (folder / "step").write_text("1")
    open("saving", "w").close()
    time.sleep(1)
for step in range(30):
    time.sleep(0.1)
    if gputrain.should_stop(step):
        sys.exit(75)
"""
    # Taken for a save, 15 seconds would make it stop 40 seconds before the deadline, and so at once.
    with started(*LAUNCH, "--deadline", "50s", "--", "python", "-c", script) as launcher:
        wait_until(Path("saving").exists)
        with frozen([launcher.pid, *descendants(launcher.pid)]):
            time.sleep(15)
        assert launcher.wait(60) == 0
    assert status("run")["save_seconds"] > 15


def test_a_script_that_runs_out_of_gpu_memory_is_not_started_again():
    script = "raise RuntimeError('CUDA out of memory. Tried to allocate 2.00 GiB')"
    run(*LAUNCH, "--max-restarts", 2, "--", "python", "-c", script, code=1)
    assert len(read_json("run/attempts.json")["attempts"]) == 1 and "CUDA out of memory" in status("run")["reason"]
