"""gputrain-finetune on SmolLM2-135M-Instruct and Debian's fortunes."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from harness import BUILD, metrics, need, run
from interruptions import attempts, interrupt_and_finish
from language_data import FORTUNES, read_token_file, write_fortune_chats, write_token_file
from language_models import SMOLLM2
from language_peer import ask_peer, largest_relative_error, packed_rows

from slurm import STUDENT

pytestmark = pytest.mark.slow
FINETUNE = ["gputrain-finetune", "--model", SMOLLM2, "--data", "chats.jsonl", "--precision", "fp32"]
CACHE = BUILD / "fetched"


@pytest.fixture
def smollm2(isolated, monkeypatch):
    """Its folder, in a cache that outlasts the test."""
    need(FORTUNES.exists(), "Debian's fortunes")
    monkeypatch.setenv("GPUTRAIN_CACHE", str(CACHE))
    result = run("gputrain", "fetch", "--json", SMOLLM2, code=None)
    need(result.returncode == 0, f"the model hub: {result.stderr}")
    return Path(json.loads(result.stdout)[0]["path"])


def test_a_short_run_has_the_losses_of_transformers_and_peft(smollm2):
    write_fortune_chats("chats.jsonl", 8)
    options = ["--seq-len", 64, "--batch-size", 1, "--max-steps", 2, "--log-every", 1, "--lr", 1e-3]
    assert "Tell me a fortune" in run(*FINETUNE, *options, "--run-dir", "run").stderr
    steps, held_out = packed_rows(SMOLLM2, "chats.jsonl", 64, 0.05, 1, 1)
    write_token_file("tokens", steps[0])
    run("test-decoder", smollm2, "tokens", "ours", "fp32", "run/adapter")
    first, last, _ = ask_peer(
        {"job": "loss", "model": smollm2, "examples": steps[0]},
        {"job": "loss", "model": smollm2, "adapter": "run/adapter", "examples": held_out},
        {"job": "gradients", "model": smollm2, "adapter": "run/adapter", "examples": steps[0], "output": "theirs"},
    )
    assert [metrics("run")[0]["loss"], metrics("run")[-1]["val_loss"]] == pytest.approx([first, last], rel=1e-4)
    assert largest_relative_error("ours", "theirs") < 1e-3
    adapter = json.loads(Path("run/adapter/adapter_config.json").read_text())
    assert (f"hf:{adapter['base_model_name_or_path']}", adapter["revision"]) == (SMOLLM2, smollm2.name)


@pytest.mark.long
def test_the_gradients_of_all_weights_match_transformers(smollm2):
    [examples], _ = packed_rows(SMOLLM2, write_fortune_chats("chats.jsonl", 2), 256, 0, 2, 1)
    run("test-decoder", smollm2, write_token_file("tokens", examples), "ours", "fp32")
    ask_peer({"job": "gradients", "model": smollm2, "examples": read_token_file("tokens"), "output": "theirs"})
    assert largest_relative_error("ours", "theirs") < 1e-3


@pytest.mark.long
@pytest.mark.slurm
def test_a_requeued_job_has_the_same_bytes_follows_the_peer_and_learns(smollm2, own_cluster):
    cluster, count = own_cluster(NODES=2, EXTRA="KillWait=60"), 24
    shutil.copytree(CACHE / "hub", "cache/hub")
    run("chown", "-R", STUDENT, "cache")
    write_fortune_chats("chats.jsonl", 200)
    # Both sides start from one adapter, since they draw different random numbers.
    ask_peer({"job": "new_adapter", "model": smollm2, "output": "start", "r": 16, "target_modules": "all-linear"})
    run("chmod", "-R", "a+rX", "start")
    options = ["--seq-len", 128, "--batch-size", 2, "--max-steps", count, "--log-every", 1, "--lr", 1e-3]
    program, layout = [*FINETUNE, *options, "--adapter", "start"], ["--ranks", 2, "--cpus-per-task", 1, "--mem", "4G"]
    variables = f"GPUTRAIN_CACHE={Path('cache').resolve()}"
    stormy = interrupt_and_finish(cluster, layout, program, ["preemption"], variables)
    assert 0 < attempts(stormy)[1]["from_step"] < count
    assert "into tokens" not in (stormy / "logs/run.log").read_text()
    calm, words = Path("calm"), shlex.join(map(str, [*layout, "--", *program]))
    answer = cluster.shell(f"{variables} gputrain submit --json --run-dir {calm} {words}")
    assert "«" in answer.stderr and "with 2 GPUs" in answer.stderr
    assert cluster.wait_for_end(json.loads(answer.stdout)["job_id"], calm)["state"] == "finished"
    adapter = "adapter/adapter_model.safetensors"
    assert (stormy / adapter).read_bytes() == (calm / adapter).read_bytes()

    steps, held_out = packed_rows(SMOLLM2, "chats.jsonl", 128, 0.05, 2, count)
    curve, before, after = ask_peer(
        {"job": "curve", "model": smollm2, "adapter": "start", "steps": steps, "lr": 1e-3},
        {"job": "loss", "model": smollm2, "examples": held_out},
        {"job": "loss", "model": smollm2, "adapter": stormy / "adapter", "examples": held_out},
    )
    ours = [line["loss"] for line in metrics(stormy)]
    print(f"the curves differ by {np.abs(np.subtract(ours, curve)).max()}; held out: {before} and then {after}")
    assert ours == pytest.approx(curve, rel=1e-3)
    assert after == pytest.approx(metrics(stormy)[-1]["val_loss"], rel=1e-4) and after < before - 0.3
