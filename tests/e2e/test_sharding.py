"""Sharded parameters in the library. The comparisons with whole parameters are in tests/ranks/sharding_test.cpp."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from harness import own_network, run
from safetensors.numpy import load_file, save_file
from test_updates import SUITE, on_ranks

# Weights, gradients and Adam's two moments, in float32.
BYTES_A_WEIGHT = 16


def test_sharded_runs_match_whole_ones_and_resume_on_other_ranks():
    on_ranks(2, *SUITE, "[sharding-begun]")
    on_ranks(3, *SUITE, "[sharding],[sharding-more],[sharding-resumed]")


def test_sharding_works_over_mpi_and_on_one_rank():
    over_mpi = [*own_network(), "gputrain", "run", "--ranks", 2, "--backend", "mpi", "--"]
    assert "of 2 over mpi" in run(*over_mpi, *SUITE, "[sharding],[sharding-begun]").stdout
    run(*SUITE, "[sharding-resumed]")


@pytest.mark.gpu
def test_sharding_works_on_gpus(gpu):
    gpu.run(2, "run", *SUITE, "[sharding]")


def stack(layers, width, *options):
    values = np.random.default_rng(0).standard_normal((width, width), np.float32) / width
    save_file({str(layer): np.roll(values, layer) for layer in range(layers)}, "start.safetensors")
    return ["test-sharding", "--layers", layers, "--width", width, *options]


def peaks(result):
    """The most that any rank has used of the host's memory and of the device's."""
    found = re.findall(r"peaks (\d+) (\d+)", result.stdout)
    assert len(found) == 4
    return np.array(found, np.int64).max(axis=0)


@pytest.mark.long
def test_no_rank_holds_the_whole_model_at_a_load_a_save_or_a_resume():
    def host_peak(run_dir, *program):
        return peaks(run("gputrain", "run", "--ranks", 4, "--run-dir", run_dir, "--", *program))[0]

    idle = host_peak("idle", *stack(1, 8, "--shard-parameters", "--max-steps", 2))
    layers, width = 32, 1024
    program = stack(layers, width, "--shard-parameters")
    for steps in [1, 3]:
        used = host_peak("run", *program, "--max-steps", steps) - idle
        # The shares are 0.25 of this, and one whole copy of the weights would add as much again.
        assert 0.25 <= used / (layers * width**2 * BYTES_A_WEIGHT) <= 0.35
    assert Path("run/best.safetensors").exists()
    shutil.rmtree("run")  # it is large


def test_a_gpu_of_four_needs_about_a_quarter_of_the_memory(simulator):
    program = stack(24, 256, "--max-steps", 2)
    whole = peaks(simulator.run(4, "whole", *program))[1]
    sharded = peaks(simulator.run(4, "sharded", *program, "--shard-parameters"))[1]
    assert sharded <= 0.35 * min(whole, 24 * 256**2 * BYTES_A_WEIGHT)
    # Beside the shares: the block in use, the next one, its gradient, and the last gradient, which is being summed.
    assert (sharded - 24 * 256**2 * BYTES_A_WEIGHT // 4) // (256**2 * 4) == 4
    expected = load_file("whole/model.safetensors")
    for name, found in load_file("sharded/model.safetensors").items():
        np.testing.assert_allclose(found, expected[name], atol=1e-4)


@pytest.mark.parametrize(
    "options, message",
    [(["--graph"], "leave out --graph"), (["--shard-optimizer", "no"], "leave out --shard-optimizer no")],
)
def test_the_check_refuses_options_that_cannot_go_with_sharding(options, message):
    assert message in run("test-sharding", "--shard-parameters", *options, "--check", code=2).stderr


@pytest.mark.parametrize("mistake", ["custom-shares", "gradients-shares"])
def test_code_that_needs_whole_tensors_is_refused(mistake):
    assert "which shard_parameters rules out" in run("test-update_mistakes", mistake, code=2).stderr
