"""Custom optimizers, the moving average, gradient callbacks, ragged batches, and tied or skipped weights.

The comparisons with plain LibTorch are in tests/ranks/updates_test.cpp.
"""

import shutil

import pytest
from harness import ROOT, run

# Each case has a run directory of its own, and not the launcher's.
SUITE = ["env", "-u", "GPUTRAIN_RUN_DIR", "-u", "GPUTRAIN_LAUNCHER", "rank-tests"]


def on_ranks(ranks, *program, **options):
    return run("gputrain", "run", "--ranks", ranks, "--", *program, **options)


def test_updates_match_plain_libtorch_and_resume_on_other_ranks():
    on_ranks(2, *SUITE, "[updates-begun]")
    on_ranks(3, *SUITE, "[updates],[updates-resumed]")


@pytest.mark.gpu
def test_updates_on_gpus_match_plain_libtorch_and_go_on_from_stored_checkpoints(gpu):
    shutil.copytree(ROOT / "tests/fixtures/updates-1", "handed-over")
    output = gpu.run(2, "run", *SUITE, "[updates],[updates-resumed]")
    assert "steps are replayed from a graph" in output.stdout + output.stderr


@pytest.mark.parametrize(
    "mistake, message",
    [
        ("custom-graph", "a graph cannot replay a custom optimizer"),
        ("gradients-graph", "leave out --graph"),
        ("custom-sharded", "its state cannot be sharded"),
        ("custom-groups", "parameter groups of its own"),
        ("custom-forgetful", "'mine' saves nothing"),
        ("custom-lbfgs", "use it in your own loop"),
        ("custom-model", "not from the model"),
        ("custom-some", "'mine' leaves out 0.bias"),
        ("custom-lr", "has the learning rate 0.5, but TrainerOptions::lr is 0.001"),
    ],
)
def test_what_cannot_work_is_refused(mistake, message):
    assert message in run("test-update_mistakes", mistake, code=2).stderr


@pytest.mark.parametrize(
    "mistake, message",
    [("frozen-by-rank", "rank 0 has 'frozen-weights"), ("ragged-sync", "switch sync_batch_norm off")],
)
def test_what_cannot_work_on_several_ranks_is_refused(mistake, message):
    result = on_ranks(2, "test-update_mistakes", mistake, code=2)
    assert message in result.stdout + result.stderr


@pytest.mark.parametrize(
    "first, second, message",
    [
        ("frozen", "frozen-other", "frozen-weights was"),
        ("none", "frozen-later", "the checkpoint holds 0.weight, which is frozen now"),
        ("none", "custom", 'optimizer was "adam" and is now "custom mine"'),
    ],
)
def test_a_resume_that_would_be_another_run_is_refused(first, second, message):
    run("test-update_mistakes", first)
    assert message in run("test-update_mistakes", second, code=2).stderr
