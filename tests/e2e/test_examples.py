import math
import re
import signal
from pathlib import Path

import pytest
from harness import ROOT, metrics, read_json, run, started, status, wait_until, weights


def test_the_plain_loop_gives_the_same_losses_on_two_ranks():
    alone = run("example-plain_loop").stdout
    together = run("gputrain", "run", "--ranks", 2, "--", "example-plain_loop").stdout
    assert "rank 0 on cpu has 13 of 25" in together and "rank 1 on cpu has 12 of 25" in together
    losses = [[float(loss) for loss in re.findall(r"loss (\S+)", text)] for text in (alone, together)]
    assert losses[1] == pytest.approx(losses[0], abs=1e-3)
    assert losses[1][-1] < losses[1][0] / 2
    assert len(re.findall(r"// changed$", (ROOT / "apps/examples/plain_loop.cpp").read_text(), re.M)) <= 10


def test_the_language_model_learns_and_resumes_exactly():
    Path("text").write_text("".join(file.read_text() for file in sorted((ROOT / "lib/gputrain/core").glob("*.h"))))

    def command(run_dir):
        return ["gputrain", "run", "--ranks", 2, "--run-dir", run_dir, "--", "example-language_model", "text", 100]

    run(*command("whole"))
    with started(*command("pieces")) as first:
        wait_until(lambda: status("pieces").get("checkpoint_step"))
        first.send_signal(signal.SIGTERM)
        assert first.wait(60) == 75
    run(*command("pieces"))
    assert Path("pieces/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()
    assert (weights("whole")["head"] == weights("whole")["embed.weight"]).all()
    assert metrics("whole")[-1]["val_loss"] < 3.5


def check_surrogate_resumes(command):
    run(*command("whole"))
    with started(*command("pieces")) as first:
        wait_until(lambda: status("pieces").get("checkpoint_step"))
        first.send_signal(signal.SIGTERM)
        assert first.wait(60) == 75
    run(*command("pieces"))
    for name in ("model.safetensors", "best.safetensors"):
        assert Path("pieces", name).read_bytes() == Path("whole", name).read_bytes()
    assert read_json("pieces/run.json")["finished_early"] == read_json("whole/run.json")["finished_early"]


# An improvement must be so large that the run soon ends.
IMPATIENT = ["example-surrogate", "--eval-every", 20, "--min-delta", 0.1, "--patience", 8, "--deterministic"]


def test_the_surrogate_stops_early_and_resumes_exactly():
    check_surrogate_resumes(lambda run_dir: ["gputrain", "run", "--ranks", 2, "--run-dir", run_dir, "--", *IMPATIENT])
    assert len((ROOT / "apps/examples/surrogate.cpp").read_text().splitlines()) < 100


@pytest.mark.gpu
def test_the_surrogate_resumes_exactly_on_gpus(gpu):
    check_surrogate_resumes(lambda run_dir: gpu.command(2, run_dir, *IMPATIENT))


def test_the_surrogate_predicts_from_cpp_and_from_python_as_the_manual_shows():
    run("example-surrogate", "--run-dir", "runs/surrogate", env={"OMP_NUM_THREADS": 1})
    page = (ROOT / "docs/library.md").read_text().split("## Predict with the result")[1]
    cpp, python = (re.search(f"```{language}\n(.*?)```", page, re.S)[1] for language in ("cpp", "python"))
    assert cpp in (ROOT / "apps/examples/surrogate.cpp").read_text()
    predicted = float(run("example-surrogate", "--predict", "runs/surrogate/best.safetensors").stdout)
    assert predicted == pytest.approx(math.exp(-0.5) * math.cos(2), abs=0.03)
    assert float(run("python", "-c", python).stdout) == pytest.approx(predicted, abs=1e-5)
