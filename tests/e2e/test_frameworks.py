"""Lightning and the Hugging Face Trainer, on one machine and on the cluster."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from harness import ROOT, TOOLS, metrics, need, read_json, run, status, wait_until
from interruptions import LAYOUTS, PATIENCE, attempts, interrupt_and_finish

pytestmark = pytest.mark.slow
PYTHON = TOOLS / "python"
LIGHTNING = ROOT / "tests/programs/lightning_script.py"
NO_HUB = {"HF_HUB_OFFLINE": 1, "HF_HUB_DISABLE_TELEMETRY": 1}


@pytest.fixture(autouse=True)
def frameworks():
    need(PYTHON.exists(), "Lightning and transformers")


@pytest.fixture
def cluster(own_cluster):
    """On a busy machine, these frameworks need more than the usual cluster's ten seconds to save and exit."""
    return own_cluster(NODES=3, EXTRA="KillWait=60")


def launch(run_dir, *program, ranks=1, **options):
    return run(
        "gputrain", "run", "--run-dir", run_dir, "--ranks", ranks, "--", PYTHON, *program, timeout=PATIENCE, **options
    )


def endings(text):
    return re.findall(r"ended at step (\d+) with (\w+)", text)


def steps_with(name, run_dir):
    return [line["step"] for line in metrics(run_dir) if name in line]


# An epoch has six batches.
@pytest.mark.parametrize(
    "arguments, steps, validations",
    [
        ("--epochs 3", 18, [6, 12, 18]),
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in [
                ("--package pytorch_lightning --workers 2 --accumulate 4", 8, [2, 4, 6, 8]),
                ("--max-steps 15 --validate-every 3", 15, [3, 6, 9, 12, 15]),
                ("--patience 2 --epochs 9", 18, [6, 12, 18]),
            ]
        ),
    ],
)
def test_lightning_ends_with_the_same_bytes_though_it_is_stopped_at_every_step(arguments, steps, validations):
    output = launch("run", LIGHTNING, "--stop-always", *arguments.split()).stdout
    straight, resumed, run_again = endings(output)
    assert straight == resumed == run_again and straight[0] == str(steps)
    assert int(re.search(r"stops: (\d+)", output)[1]) >= steps - len(validations)
    assert steps_with("loss", "run") == steps_with("train_loss", "run") == list(range(1, steps + 1))
    assert steps_with("val_loss", "run") == validations
    assert all(line["loss"] == pytest.approx(line["train_loss"]) for line in metrics("run") if "loss" in line)
    assert status("run").items() >= {"state": "finished", "checkpoint_step": steps}.items()


@pytest.mark.long
def test_lightning_on_two_ranks_survives_a_signal_to_one_and_a_kill():
    script = [LIGHTNING, "--workers", 1]
    whole = launch("whole", *script, ranks=2).stdout
    launch("run", *script, "--stop-at", 8, ranks=2, code=75)
    assert status("run").items() >= {"state": "stopped", "checkpoint_step": 8, "total_steps": 24}.items()
    launch("run", *script, "--stop-at", 13, "--signal", "SIGKILL", "--every", 1e-9, ranks=2, code=None)
    assert status("run").items() >= {"state": "failed", "checkpoint_step": 12}.items()
    assert endings(launch("run", *script, ranks=2).stdout) == endings(whole) != []


def test_a_lightning_checkpoint_of_version_1_resumes():
    """It is from the middle of the second epoch. Dropout is off, since its numbers depend on the processor."""
    fixture = ROOT / "tests/fixtures/lightning-1"
    shutil.copytree(fixture / "run", "run")
    assert "resuming at step 8" in launch("run", LIGHTNING, "--dropout", 0).stderr
    weights = torch.load("run/checkpoints/step-00000024/lightning.ckpt")["state_dict"]
    torch.testing.assert_close(dict(weights), torch.load(fixture / "expected.pt"))


def test_lightning_trains_without_the_launcher():
    result = run(PYTHON, LIGHTNING, env={"PYTHONPATH": ROOT / "lib/python"})
    assert endings(result.stdout)[0][0] == "24" and result.stderr.count("does not save, resume or log") == 1
    assert [path.name for path in Path().iterdir()] == ["home"]


MISTAKES = """
import lightning, gputrain, os
from lightning.pytorch.demos.boring_classes import BoringModel

def fit(**arguments):
    callbacks = [gputrain.lightning.GputrainCallback()]
    try:
        lightning.Trainer(max_steps=2, callbacks=callbacks, logger=False).fit(BoringModel(), **arguments)
    except SystemExit as refusal:
        print("code", refusal.code)

fit()
fit(ckpt_path=gputrain.lightning.latest_checkpoint())
gputrain.lightning.latest_checkpoint()
fit()
os.environ.update(WORLD_SIZE="4", LOCAL_WORLD_SIZE="2")
fit()
"""


@pytest.mark.long
def test_a_lightning_script_that_could_not_resume_is_refused():
    result = launch("run", "-c", MISTAKES)
    assert result.stdout.count("code 2") == 3
    assert re.search("would start over.*not given the run's newest.*devices=2 and num_nodes=2", result.stderr, re.S)


@pytest.mark.long
@pytest.mark.slurm
@pytest.mark.parametrize("layout", LAYOUTS)
def test_lightning_through_every_interruption(cluster, layout):
    script = [shutil.copy(LIGHTNING, "train.py"), "--epochs", 70, "--pace", 0.5]
    run_dir = interrupt_and_finish(cluster, LAYOUTS[layout], [PYTHON, *script])
    assert steps_with("loss", run_dir) == list(range(1, 421))
    assert endings((run_dir / "logs/run.log").read_text()) == endings(launch("calm", *script, ranks=2).stdout) != []


@pytest.mark.long
@pytest.mark.slurm
@pytest.mark.parametrize("layout", LAYOUTS)
def test_hugging_face_through_every_interruption(cluster, layout):
    script = [shutil.copy(ROOT / "tests/programs/hugging_face.py", "train.py"), "long"]
    variables = " ".join(f"{name}={value}" for name, value in NO_HUB.items())
    run_dir = interrupt_and_finish(cluster, LAYOUTS[layout], [PYTHON, *script], variables=variables)
    assert steps_with("loss", run_dir) == list(range(5, 401, 5))
    launch("calm", *script, ranks=2, env=NO_HUB)
    assert read_json(run_dir / "result.json") == pytest.approx(read_json("calm/result.json"))


UNCHANGED = """
import lightning, time
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel

class Slow(BoringModel):
    def on_train_batch_start(self, *_):
        time.sleep(0.02)

saver = ModelCheckpoint("own", save_last=True, enable_version_counter=False)
trainer = lightning.Trainer(devices=2, max_epochs=-1, callbacks=[saver], logger=False, enable_progress_bar=False)
trainer.fit(Slow(), ckpt_path="last")
"""


@pytest.mark.long
@pytest.mark.slurm
@pytest.mark.parametrize("resumable", [[], ["--resumable"]], ids=["plain", "resumable"])
def test_an_unchanged_lightning_script_never_requeues_itself(cluster, resumable):
    Path("train.py").write_text(UNCHANGED)
    job, run_dir = cluster.submit("--ranks-per-node", 2, *resumable, "--", PYTHON, "train.py")
    last, log = Path("own/last.ckpt"), run_dir / "logs/run.log"
    wait_until(last.exists, timeout=PATIENCE)
    cluster.shell(f"scancel --batch --signal=USR1 {job}")
    if resumable:
        wait_until(lambda: "Restored all states" in log.read_text(), timeout=PATIENCE, pause=0.2)
        saved = last.stat().st_mtime
        wait_until(lambda: last.stat().st_mtime > saved)
        cluster.shell(f"gputrain stop {job}")
    assert cluster.wait_for_end(job, run_dir)["state"] == ("stopped" if resumable else "failed")
    assert int(cluster.job(job)["Restarts"]) == len(attempts(run_dir)) - 1 == len(resumable)
    assert "auto-requeue" not in log.read_text()
