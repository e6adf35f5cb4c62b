"""Early stopping, the best weights, validation, a program's own values and schedule, and its command line."""

from pathlib import Path

import numpy as np
import pytest
from harness import metrics, read_json, run, status, weights
from safetensors import safe_open


def fit(run_dir, *options, code=0):
    return run("test-fits", "--run-dir", run_dir, *options, code=code)


def on_ranks(ranks, run_dir, *options, code=0):
    launcher = ["gputrain", "run", "--ranks", ranks, "--run-dir", run_dir, "--on-finish", "echo done >> hook"]
    return run(*launcher, "--", "test-fits", *options, code=code)


def best_step(run_dir):
    with safe_open(Path(run_dir, "best.safetensors"), "np") as file:
        return int(file.metadata()["step"])


def validations(run_dir, name="val_mae"):
    return {line["step"]: line[name] for line in metrics(run_dir) if name in line}


def final(run_dir):
    return Path(run_dir, "model.safetensors").read_bytes()


@pytest.mark.parametrize("how, step", [(["--finish-at", 7], 7), (["--finish-after", 2], 10)])
def test_one_rank_s_callback_finishes_the_run_at_that_step(how, step):
    on_ranks(2, "run", *how, "--max-steps", 1000)
    assert [status("run")[key] for key in ("state", "step", "total_steps")] == ["finished", step, step]
    assert Path("hook").read_text() == "done\n" and list(validations("run")) == [5, step]
    on_ranks(2, "plain", "--max-steps", step)
    # Without the callback, so only the run directory knows.
    assert f"nothing to train: this run finished at step {step}" in fit("run", "--max-steps", 1000).stderr
    assert final("run") == final("plain")
    run("gputrain", "checkpoints", "run", "--rewind", 5)
    assert "finished at step 20;" in fit("run").stderr


def test_patience_ends_at_the_same_step_through_resumes_and_can_be_raised():
    options = ["--max-steps", 5000, "--eval-every", 3, "--lr", 0.1, "--min-delta", 0.001, "--patience"]
    assert "val_mae has not improved in 4 validations" in fit("whole", *options, 4).stderr
    seen = validations("whole")
    lowest, since = np.inf, 0
    for value in seen.values():
        assert since < 4
        lowest, since = (value, 0) if value < lowest - 0.001 else (lowest, since + 1)
    last = status("whole")["step"]
    assert since == 4 and list(seen) == list(range(3, last + 1, 3)) and best_step("whole") == min(seen, key=seen.get)

    fit("run", *options, 4, "--max-steps", last - 8)  # its last step is validated, but does not count
    fit("run", *options, 4, "--signal-at", last - 3, code=75)
    fit("run", *options, 2)
    fit("run", *options, 4)
    assert "nothing to train" in fit("run", *options, 4).stderr
    assert "early, because val_mae has not improved" in run("gputrain", "status", "run").stdout
    assert status("run")["step"] == last and final("run") == final("whole")


def test_the_best_weights_follow_any_metric_in_either_direction():
    assert "lowest val_mae" in fit("usual").stderr
    seen = validations("usual")
    assert best_step("usual") == min(seen, key=seen.get) != max(seen, key=seen.get)
    assert "no best.safetensors is written" in fit("unknown", "--metrics", "gap").stderr

    typo = fit("run", "--metrics", "gap", "--best-metric", "gapp:max", code=2).stderr
    assert "the validation gives gap" in typo
    fit("run", "--metrics", "gap", "--best-metric", "val_gap:max")
    assert best_step("run") == max(seen, key=seen.get)
    other = ["--metrics", "gap", "--best-metric", "gap:min"]
    assert "--accept-change best-metric" in fit("run", *other, code=2).stderr
    fit("run", *other, "--accept-change", "best-metric")
    assert best_step("run") == 20 and read_json("run/run.json")["best"] == {"metric": "gap", "goal": "min"}


def check_own_values(run_dir):
    lines = metrics(run_dir)
    assert [line["step"] for line in lines] == [5, 10, 15, 20]
    for line in lines:
        assert line["again"] == pytest.approx(line["loss"], rel=1e-5)
        assert line["index"] == 19.5 and line["last_step"] == line["step"] - 2
        assert line["validated"] == line.get("val_loss", line.get("val_mae"))
        assert line["tokens_per_second"] == pytest.approx(3 * line["samples_per_second"])


def test_own_values_are_means_over_the_window_and_all_ranks_also_through_a_resume():
    options = ["--logs", "again", "--micro-batch", 2, "--metrics", "default"]
    fit("run", *options, "--signal-at", 7, code=75)
    on_ranks(3, "run", *options)
    check_own_values("run")
    assert "Trainer's own metrics" in fit("clash", "--logs", "lr", code=2).stderr


@pytest.mark.gpu
def test_own_values_are_added_up_in_a_graph(gpu):
    result = gpu.run(2, "run", "test-fits", "--logs", "again", "--graph", "--deterministic")
    assert "replayed from a graph" in result.stderr
    check_own_values("run")


@pytest.mark.parametrize(
    "mistake, code, words",
    [
        ("backward", 0, "the loss function calls `backward`"),
        ("late-log", 0, "'test' is logged outside `fit`"),
        ("metric", 1, "use the names that set_metrics gives"),
    ],
)
def test_a_mistake_in_the_program_is_named(mistake, code, words):
    assert fit("run", "--mistake", mistake, code=code).stderr.count(words) == 1
    assert metrics("run")[0]["val_mae"] > 0


def test_validation_can_take_derivatives():
    assert "eval_gradients" in fit("run", "--derivatives", "--eval-gradients", "no", code=1).stderr
    fit("run", "--derivatives")
    found = weights("run")
    x = (np.arange(4000, 4040) ** 2 % 101 - 50).reshape(10, 4) / 32
    slopes = ((1 - np.tanh(x @ found["0.weight"].T + found["0.bias"]) ** 2) * found["2.weight"]) @ found["0.weight"]
    assert metrics("run")[-1]["val_loss"] == pytest.approx((slopes**2).sum() / 10, rel=1e-5)


def test_a_program_s_own_schedule_sets_the_rate_under_the_warm_up():
    fit("run", "--own-schedule", "--warmup-steps", 4, "--log-every", 1)
    expected = [0.02 * (1 - step / 20) * min(1, (step + 1) / 4) for step in range(20)]
    assert [line["lr"] for line in metrics("run")] == pytest.approx(expected)
    assert "a schedule of its own" in fit("other", "--own-schedule", "--schedule", "cosine", code=2).stderr


def test_a_program_has_the_trainer_s_options_beside_its_own():
    shown = " ".join(run("example-surrogate", "--help").stdout.split())
    assert "--width N units in each hidden layer (default: 32)" in shown and "over all ranks (default: 64)" in shown
    Path("my.conf").write_text("width = 5\nmax_steps = 3\nlr = 0.5\nrun-dir = mine\n")
    run("example-surrogate", "--config", "my.conf", "--check")
    assert not Path("mine").exists()
    run("gputrain", "run", "--", "example-surrogate", "--config", "my.conf", "--lr", 0.25, "--no-eval")
    assert weights("mine")["layers.0.weight"].shape == (5, 3)
    assert [(line["step"], line["lr"], "val_mae" in line) for line in metrics("mine")] == [(3, 0.25, False)]
    changed = run("example-surrogate", "--config", "my.conf", "--lr", 0.25, "--width", 6, code=2)
    assert 'width was "5" and is now "6"' in changed.stderr


@pytest.mark.parametrize(
    "options, complaint",
    [
        (["--widht", 3], "did you mean --width"),
        (["--width", "1.5"], "whole number"),
        (["--width", 0], "--width is below 1"),
        (["--best-metric", "gap"], "gap:max or gap:min"),
        (["--no-eval", "--patience", 2], "--patience needs validation"),
    ],
)
def test_check_finds_a_mistake(options, complaint):
    assert complaint in run("example-surrogate", "--check", *options, code=2).stderr
