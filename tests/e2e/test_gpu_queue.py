"""The queue of a shared server, with several Unix users."""

import contextlib
import fcntl
import json
import os
import re
import signal
import socket
import struct
import threading
import time
from pathlib import Path
from shlex import split

import pytest
from harness import gpus, read_json, run, started, status, wait_until
from shared_server import Server

ANA, BEN, EVE = 4242, 4243, 4244
BORROW = ["--preemptible", "--resumable"]


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def post_ticket(stack, name, content, user=EVE):
    """Shows a ticket as a living launcher does, and never takes a turn."""
    path = Path(f"/dev/shm/gputrain-ticket-{os.stat('/proc/self/ns/net').st_ino}-{os.getpid()}{name}")
    file = stack.enter_context(path.open("wb", buffering=0))
    stack.callback(path.unlink, missing_ok=True)
    file.write(content if isinstance(content, bytes) else json.dumps({"format_version": 1, **content}).encode())
    os.chown(path, user, -1)
    done = threading.Event()

    def lock(kind, start, length):
        fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, os.SEEK_SET, start, length, 0))

    def stay_awake():
        while not done.wait(0.5):
            lock(fcntl.F_UNLCK, 0, int(time.monotonic()))

    lock(fcntl.F_WRLCK, int(time.monotonic()), 0)
    thread = threading.Thread(target=stay_awake)
    thread.start()
    stack.callback(thread.join)
    stack.callback(done.set)
    return path


def test_the_user_who_holds_the_fewest_is_next_and_a_large_request_is_not_overtaken(stack):
    server = Server(stack, {}, {})
    server.start(ANA, "a1", "--deadline", "1h")
    server.start(ANA, "a2", "--deadline", "2h")
    for user, name, count in ((BEN, "big", 2), (ANA, "a3", 1), (EVE, "e1", 1)):
        server.start(user, name, "--gpus", count, state="queued")
    assert server.queue() == ["big", "e1", "a3"]
    shown = server.run(EVE, "gpus").stdout
    assert re.search(r"\n0 .* \S+ ago +(59m\d\ds|1h00m) +- +a1\n", shown)
    assert re.search(r"\n1 +\S+ +2 +\S+ ago +in (1h59m|2h00m) +- +big\n2 +\S+ +1 +\S+ ago +\? ", shown), shown
    wait_until(lambda: "place 3 in the queue" in status("a3")["reason"])
    assert not any(b"worker" in file.read_bytes() or b"/tmp" in file.read_bytes() for file in server.tickets())

    server.end("a1")
    assert server.cards()[0]["reason"] == "is kept for the queue"
    assert "ahead in the queue" in server.run(EVE, "run", "--run-dir", "e2", "--", "true", code=2).stderr
    assert "will stop waiting" in server.run(ANA, "stop", "--wait", "a3").stderr
    assert server.queue() == ["big", "e1"]
    assert server.next_after("a2") == "big"
    assert server.next_after("big") == "e1"
    server.end("e1")
    wait_until(lambda: not server.tickets())


def test_a_preemptible_run_gives_way_as_often_as_needed_and_can_be_stopped_while_it_waits(stack):
    server = Server(stack, {}, {})
    server.start(ANA, "firm")
    borrower = server.start(ANA, "loan", *BORROW, "--max-attempts", 1, "--on-stop", "touch stopped")
    for turn in range(2):
        server.start(BEN, f"b{turn}")
        assert re.search(r"loan +queued .*waiting for GPUs", server.run(ANA, "status", "loan").stdout)
        assert server.next_after(f"b{turn}") == "loan"
    server.start(BEN, "last")
    assert not Path("stopped").exists()
    server.run(ANA, "stop", "loan")
    assert borrower.wait(60) == 75 and status("loan")["state"] == "stopped" and Path("stopped").exists()
    assert [each["reason"] for each in read_json("loan/attempts.json")["attempts"]] == ["gave its GPUs back"] * 3
    assert server.order().count("firm") == 1 and status("firm")["state"] == "running"


def test_only_a_program_that_can_resume_is_preemptible():
    def refusal(*words, **env):
        return run("gputrain", "run", "--preemptible", *words, "--", "true", env={**gpus({}), **env}, code=2).stderr

    assert "would start over" in refusal()
    assert "one shared server" in refusal("--resumable", *split("--nnodes 2 --node-rank 0 --master-addr localhost"))


@pytest.mark.slow
def test_the_trainer_resumes_exactly_after_giving_its_gpu_back(simulator):
    train = split("gputrain-train --model mlp --data generated --epochs 12 --log-every 1")
    with started("gputrain", "run", "--devices", 0, "--preemptible", "--run-dir", "loan", "--", *train) as borrower:
        wait_until(lambda: status("loan").get("step"))
        with contextlib.ExitStack() as stack:
            cards = [card["uuid"] for card in json.loads(run("gputrain", "gpus", "--json").stdout)]
            post_ticket(stack, "", {"cards": cards[:1], "queued": 1})
            wait_until(lambda: status("loan")["state"] == "queued")
        assert borrower.wait(240) == 0
    first, second = read_json("loan/attempts.json")["attempts"]
    assert 0 < first["saved_step"] == second["from_step"] < status("loan")["total_steps"]
    run("gputrain", "run", "--devices", 0, "--run-dir", "plain", "--", *train)
    assert Path("loan/model.safetensors").read_bytes() == Path("plain/model.safetensors").read_bytes()


def test_beyond_the_sites_limit_only_preemptible_runs_start(stack):
    server = Server(stack, {}, {}, {})
    Path("site.conf").write_text("format-version = 1\nmax-gpus-per-user = 1\n")
    server.env["GPUTRAIN_SITE_PROFILE"] = server.folder / "site.conf"

    def refusal(*options):
        return server.run(ANA, "run", "--run-dir", "no", *options, "--", "true", code=2).stderr

    assert "may hold only 1" in refusal("--gpus", 2, "--wait")
    assert "locked" in refusal("--max-gpus-per-user", 3)
    server.start(ANA, "a1", "--gpus", "all")
    assert "you hold 1" in refusal() and "you hold 1" in refusal("--devices", 2, "--force")
    server.start(ANA, "a2", state="queued")
    server.start(ANA, "loan", *BORROW)
    server.start(BEN, "b1")
    assert re.search("at the limit +a2", server.run(BEN, "gpus").stdout)
    assert server.next_after("a1") == "a2"


def test_a_killed_or_suspended_waiter_blocks_nobody_and_a_removed_ticket_comes_back(stack):
    server = Server(stack, {})
    server.start(ANA, "a1")
    killed, suspended, _ = (server.start(BEN, name, state="queued") for name in ("killed", "suspended", "b1"))
    server.start(EVE, "e1", state="queued")
    server.remove_tickets()
    wait_until(lambda: server.queue() == ["killed", "e1", "suspended", "b1"])
    killed.kill()
    killed.wait()
    assert "killed" not in server.queue()
    suspended.send_signal(signal.SIGSTOP)
    assert server.next_after("a1") == "b1"
    suspended.send_signal(signal.SIGCONT)
    wait_until(lambda: len(server.queue()) == 2)
    assert server.next_after("b1") == "suspended"
    server.start(BEN, "b2", state="queued")
    assert not any(b"killed" in file.read_bytes() for file in server.tickets())


def test_garbled_and_lying_tickets_block_nobody_and_stay_text(stack):
    server = Server(stack, {}, {})
    first = {"cards": server.uuids, "queued": 0, "overtaken": 3, "count": 2}
    path = post_ticket(stack, "liar", {**first, "name": "\x1b[2J\n" + "x" * 5000, "user": 0})
    post_ticket(stack, "holder", {**first, "started": 1, "name": "holds-nothing"})
    for index, content in enumerate((b"", b"\xff{", b"[" * 9000, b" " * 10**6, {**first, "format_version": 2})):
        post_ticket(stack, f"garbled{index}", content)
    for name, make in (("pipe", os.mkfifo), ("link", lambda new: os.symlink(server.folder / "order", new))):
        make(f"{path}{name}")
        stack.callback(os.unlink, f"{path}{name}")
    assert server.queue() == ["?[2J?" + "x" * 55]
    shown = server.run(ANA, "gpus").stdout
    assert not re.search("\x1b|holds-nothing|root", shown) and len(shown.splitlines()) == 6
    server.start(ANA, "a1", state="queued")
    server.run(BEN, "run", "--run-dir", "b1", "--", "true")
    wait_until(lambda: server.order() == ["a1"])


def test_a_launcher_that_knows_only_claims_never_shares_a_gpu(stack):
    server = Server(stack, {}, {})

    def claim(uuid):
        held = stack.enter_context(socket.socket(socket.AF_UNIX))
        held.bind(f"\0gputrain-{uuid}")
        return held

    released = claim(server.uuids[0])
    server.start(ANA, "a1")
    with pytest.raises(OSError, match="in use"):
        claim(server.uuids[1])
    server.start(BEN, "b1", state="queued")
    assert [card["run"] and card["run"]["name"] for card in server.cards()] == [None, "a1"]
    released.close()
    wait_until(lambda: "b1" in server.order())
    with pytest.raises(OSError, match="in use"):
        claim(server.uuids[0])


def test_an_idle_card_is_marked_and_its_run_says_so_until_it_works_again(stack):
    server = Server(stack, {"utilization": 90}, {})
    server.start(ANA, "notebook", "--gpus", 2, "--idle-after", "1s")
    wait_until(lambda: [card["run"]["idle"] for card in server.cards()] == [False, True])
    assert re.search(r"\n1 .* IDLE +notebook", server.run(BEN, "gpus").stdout)
    assert "GPU 1 has been idle for over 1s" in server.run(ANA, "status", "notebook").stdout
    assert Path("notebook/logs/run.log").read_text().count("GPU 1 has been idle") == 1
    gpus({"utilization": 90}, {"utilization": 5})
    wait_until(lambda: not status("notebook").get("reason") and not server.cards()[1]["run"]["idle"])
