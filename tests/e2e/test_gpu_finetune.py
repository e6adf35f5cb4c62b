"""gputrain-finetune on GPUs, against the CPU, which the other tests compare with transformers."""

import json
from pathlib import Path

import pytest
from harness import largest_difference, metrics, run, weights
from language_data import write_token_file
from language_models import SMOLLM2_CONFIG, write_full_rows, write_random_model
from language_peer import largest_relative_error
from test_finetune import TRAIN, files_of, inputs, on_ranks  # noqa: F401
from test_finetune_models import RECORDS, write_case


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case, precision, bound",
    [("qwen3", "fp32", 1e-4), ("mistral", "fp16", 0.02), ("llama3+lora", "fp16", 0.02), ("qwen3+lora", "auto", 0.1)],
)
def test_logits_and_gradients_are_those_of_the_cpu(gpu, case, precision, bound):
    """From Ampere on, 16 bits take flash attention: with grouped queries, examples of one token, and windows."""
    model, adapter = write_case(Path(), case)
    program, last = ["test-decoder", model, write_token_file("mixed", RECORDS)], [adapter] if adapter else []
    on_ranks(1, "on-cpu", *program, "cpu", "fp32", *last)
    gpu.run(1, "on-gpu", *program, "gpu", precision, *last)
    assert largest_relative_error("gpu", "cpu") < bound


@pytest.mark.gpu
@pytest.mark.parametrize(
    "rank, options",
    [(4, []), (0, ["--precision", "fp16"]), (4, ["--shard-parameters", "--recompute"]), (0, ["--shard-parameters"])],
)
def test_training_follows_the_cpu(gpu, rank, options):
    train = [*TRAIN, "--epochs", 1, "--lora-rank", rank, "--optimizer", "sgd", "--lr", 0.1]
    on_ranks(1, "cpu", *train, "--precision", "fp32")
    gpu.run(2, "gpus", *train, *options)
    assert [line["loss"] for line in metrics("gpus")] == pytest.approx([line["loss"] for line in metrics("cpu")], 0.01)
    assert largest_difference(weights("gpus"), weights("cpu")) < 0.01


@pytest.mark.gpu
def test_a_resumed_run_gives_the_same_bytes(gpu):
    for name, steps in [("whole", 6), ("parts", 3), ("parts", 6)]:
        gpu.run(1, name, *TRAIN, "--deterministic", "--max-steps", steps)
    assert files_of("whole/adapter") == files_of("parts/adapter")


@pytest.mark.gpu
@pytest.mark.long_when_simulated
@pytest.mark.parametrize(
    "ranks, options", [(1, []), (1, ["--lora-rank", 0, "--recompute"]), (2, ["--lora-rank", 0, "--shard-parameters"])]
)
def test_the_estimate_is_near_the_peak(gpu, ranks, options):
    """The allowance for CUDA itself is outside the allocator, so it is left out."""
    layers, rows = (4, 2) if gpu.simulated else (30, 8)
    write_random_model("smollm2", {**SMOLLM2_CONFIG, "num_hidden_layers": layers})
    train = [*TRAIN, "--model", "smollm2", "--data", write_full_rows("full", 3 * rows, 512), "--seq-len", 512, *options]
    train += ["--batch-size", rows, "--lr", 1e-5, "--no-eval"]
    estimate = json.loads(run(*train, "--check", "--json", env={"GPUTRAIN_CHECK_RANKS": ranks}).stdout)
    gpu.run(ranks, "run", *train)
    peak = metrics("run")[-1]["peak_gpu_bytes"]
    print(estimate, peak)
    assert 0.7 * (estimate["gpu_bytes"] - estimate["overhead_bytes"]) < peak < estimate["gpu_bytes"] - 0.5e9


def simulated_counts(simulator, name, *program):
    simulator.run(2, name, *program, env={"GPUTRAIN_SIMULATOR_COUNTS": name})
    return json.loads(Path(f"{name}-0.json").read_text())


def test_a_step_does_not_make_the_host_wait(simulator):
    train = [*TRAIN, "--precision", "fp16", "--no-eval", "--log-every", 50, "--micro-batch", 2, "--recompute"]
    short, long = (simulated_counts(simulator, f"run{steps}", *train, "--max-steps", steps) for steps in (4, 5))
    assert long["draining_waits"] == short["draining_waits"] and long["host_waits"] == short["host_waits"] + 1
