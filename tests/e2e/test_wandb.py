"""The real `wandb` package, in a network that has nothing but a stand-in for its server."""

import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
from harness import ROOT, TOOLS, metrics, need, own_network, read_json, run, started, status, wait_until
from interruptions import attempts, interrupt_and_finish

SERVER = [sys.executable, ROOT / "tests/support/wandb_server.py"]
LOGIN = {"WANDB_API_KEY": "0" * 40, "WANDB_ERROR_REPORTING": "false", "WANDB_BASE_URL": "http://127.0.0.1:8080"}
NO_SERVER = {"WANDB_BASE_URL": "http://127.0.0.1:8081"}
SHOW = ["sh", "-c", 'echo "id=${WANDB_RUN_ID-none} resume=${WANDB_RESUME-none} mode=${WANDB_MODE-none}"']
TRAINER = ["gputrain-train", "--model", "mlp", "--data", "generated", "--log-every", 10, "--wandb", "digits"]
SCRIPT = """
import gputrain, os, sys, time, wandb
folder, last = gputrain.latest_checkpoint(), int(sys.argv[1])
run = wandb.init(project="script")
for step in range(int((folder / "step").read_text()) + 1 if folder else 1, last + 1):
    time.sleep(0 if os.path.exists("hurry") else 0.5)
    run.log({"loss": 1 / step}, step=step)
    stop = gputrain.should_stop(step, last)
    if stop or step == last:
        with gputrain.checkpoint(step) as folder:
            (folder / "step").write_text(str(step))
    if stop:
        sys.exit(gputrain.EXIT_STOPPED)
"""


@pytest.fixture(autouse=True)
def logged_in(isolated, monkeypatch):
    need((TOOLS / "wandb").exists(), "wandb")
    for name in [name for name in os.environ if name.startswith("WANDB_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name, value in {**LOGIN, "PATH": f"{os.environ['PATH'].split(':')[0]}:{TOOLS}:{os.environ['PATH']}"}.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def network():
    """What to put before a command to run it beside the server."""
    with started(*own_network(), *SERVER, "127.0.0.1", 8080, "server.json") as server:
        wait_until(Path("server.json").exists)
        yield [
            "nsenter",
            "--target",
            server.pid,
            "--net",
            *(["--user", "--preserve-credentials"] if os.geteuid() else []),
        ]


def id_of(run_dir):
    return read_json(Path(run_dir, "run.json"))["id"]


def received(run_dir):
    """The steps and losses of the one run that the server has."""
    runs = read_json("server.json")
    assert list(runs) == [id_of(run_dir)]
    return [(row["_step"], row["loss"]) for row in runs[id_of(run_dir)]["rows"]]


def logged(run_dir):
    return [(line["step"], line["loss"]) for line in metrics(run_dir)]


def test_each_run_and_rank_has_an_id_unless_the_user_decides(network):
    def shown(run_dir, *options, **env):
        result = run(*network, "gputrain", "run", "--run-dir", run_dir, *options, "--", *SHOW, env=env)
        return sorted(re.findall(r"id=(\S+) resume=(\S+) mode=(\S+)", result.stdout))

    assert shown("a", "--ranks", 2) == [(id_of("a"), "allow", "none"), (id_of("a") + "-rank1", "allow", "none")]
    assert shown("a") == [(id_of("a"), "allow", "none")]
    assert shown("a", "--ranks", 2, WANDB_RUN_ID="mine", WANDB_RESUME="must") == [("mine", "must", "none")] * 2
    assert shown("a", WANDB_RUN_ID="") == [("none", "none", "none")]
    assert shown("started by a", WANDB_RUN_ID=id_of("a"), GPUTRAIN_WANDB_ID=id_of("a"))[0][0] == id_of("started by a")
    assert shown("a", **NO_SERVER)[0][2] == "offline"
    assert shown("a", **NO_SERVER, WANDB_MODE="online")[0][2] == "online"
    assert shown("a", **NO_SERVER, WANDB_API_KEY=None)[0][2] == "none"
    run(*network, "gputrain", "sweep", "--run-dir", "sweep", "--set", "lr=1,2", "--", *SHOW, "{lr}")
    logs = "".join(log.read_text() for log in Path("sweep").glob("*/logs/run.log"))
    assert len(set(re.findall(r"id=(\w{16}) resume", logs))) == 2


def test_the_id_comes_back_from_the_mirror_and_changes_with_a_rewind(network):
    Path("train.py").write_text(
        "import gputrain, os\ngputrain.latest_checkpoint()\nprint(os.environ['WANDB_RUN_ID'])\n"
        "with gputrain.checkpoint(1) as folder: (folder / 'state').write_text('1')"
    )

    def shown(run_dir):
        return run(
            *network, "gputrain", "run", "--run-dir", run_dir, "--mirror", "far", "--", "python", "train.py"
        ).stdout

    assert shown("a") == shown("elsewhere") == id_of("a") + "\n"
    run("gputrain", "checkpoints", "elsewhere", "--rewind", 0)
    assert shown("elsewhere") == id_of("a") + "-rewind1\n"


@pytest.mark.slow
def test_a_script_without_a_network_works_offline_and_the_command_shown_uploads_it(network):
    Path("train.py").write_text(SCRIPT)
    Path("hurry").touch()
    for last in (3, 6):
        log = run(*network, "gputrain", "run", "--run-dir", "a", "--", "python", "train.py", last, env=NO_SERVER).stderr
    assert "cannot reach 127.0.0.1, so W&B works offline" in log and read_json("server.json") == {}
    run(*network, "sh", "-c", re.search("later with: (.*)", log)[1])
    assert received("a") == [(step, 1 / step) for step in range(1, 7)]


@pytest.mark.slow
def test_the_trainer_sends_each_step_once_though_it_is_killed(network):
    command = [*network, "gputrain", "run", "--run-dir", "a", "--", "test-probe", "steps=1000", "log=2", "save=400"]
    command += ["samples=3000", "pace=0.3", "hurry=hurry"]
    env = {"GPUTRAIN_WANDB": "probe"}
    with started(*command, env=env) as first:
        wait_until(lambda: any(one["rows"] for one in read_json("server.json").values()), pause=0.2)
        assert status("a")["state"] == "running"
        first.send_signal(signal.SIGKILL)
    Path("hurry").touch()
    wait_until(lambda: "failed" in run("gputrain", "status", "a").stdout, pause=0.2)
    run(*command, env=env)
    assert received("a") == logged("a") and len(logged("a")) >= 500


@pytest.mark.slow
def test_the_trainer_without_a_network_or_a_launcher(network):
    for steps in (20, 40):
        log = run(*network, *TRAINER, "--run-dir", "a", "--max-steps", steps, env=NO_SERVER).stderr
    assert "so W&B works offline" in log and "may lack" not in log
    run(*network, "sh", "-c", re.search("later with: (.*)", log)[1])
    assert received("a") == logged("a") and len(logged("a")) == 4
    sent = read_json("server.json")[id_of("a")]
    assert sent["project"] == "digits" and sent["config"]["model"]["value"] == "mlp"


def test_the_trainer_finishes_whatever_is_wrong_with_wandb(network):
    without = {"PATH": os.environ["PATH"].replace(f"{TOOLS}:", "")}
    assert "pip install wandb" in run(*network, *TRAINER, "--run-dir", "a", "--max-steps", 2, env=without).stderr
    log = run(*network, *TRAINER, "--run-dir", "b", "--max-steps", 2, env={"WANDB_API_KEY": None}).stderr
    assert "works offline, because it could not start" in log and "wandb sync" in log
    assert status("a")["state"] == status("b")["state"] == "finished"
    assert "WANDB_ENTITY" in run(*TRAINER[:-1], "lab/digits", "--check", code=2).stderr


@pytest.mark.long
@pytest.mark.slurm
@pytest.mark.parametrize("program", ["script", "trainer"])
def test_one_run_across_requeues(cluster, program):
    Path("train.py").write_text(SCRIPT)
    programs = {
        "script": [TOOLS / "python", "train.py", 400],
        "trainer": ["test-probe", "steps=400", "log=2", "samples=3000", "pace=0.5", "hurry=hurry"],
    }
    env = {**LOGIN, "WANDB_BASE_URL": "http://head:8080", "GPUTRAIN_WANDB": "probe", "PATH": f"{TOOLS}:$PATH"}
    variables = " ".join(f"{name}={value}" for name, value in env.items())
    with started(*cluster.script(), "exec", SERVER[0], shutil.copy(SERVER[1], "."), "head", 8080, "server.json"):
        wait_until(Path("server.json").exists)
        run_dir = interrupt_and_finish(cluster, [], programs[program], ["preemption", "time limit"], variables)
    if program == "trainer":
        assert received(run_dir) == logged(run_dir)
    else:  # preemption ends wandb's own process, with the rows that it has not sent yet
        steps, preempted_at = [step for step, _ in received(run_dir)], attempts(run_dir)[0]["saved_step"]
        assert steps == sorted(set(steps)) and set(steps) >= set(range(preempted_at + 1, 401))
