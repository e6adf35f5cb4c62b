"""The C++ examples on the test cluster, through a requeue."""

import re
import shutil
from pathlib import Path

import pytest
from accelerator import SIMULATOR
from harness import BUILD, metrics, status, wait_until
from interruptions import attempts

pytestmark = [pytest.mark.slurm, pytest.mark.long]

SURROGATE = ["--eval-every", 20, "--min-delta", 0.1, "--deterministic"]
# The arguments on CPU ranks and on the simulated accelerator, which is slower. Each run must last some seconds.
EXAMPLES = {
    "gan": {"cpu": [2000], "simulated": [300]},
    "surrogate": {"cpu": [*SURROGATE, "--patience", 100], "simulated": [*SURROGATE, "--patience", 20]},
}


def figures(run_dir):
    is_measured = re.compile("time|gpu|peak_|.*seconds?$").match
    return [{name: value for name, value in line.items() if not is_measured(name)} for line in metrics(run_dir)]


@pytest.mark.parametrize("device", ["cpu", "simulated"])
@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_that_is_requeued_ends_with_the_bytes_of_one_that_is_not(cluster, example, device):
    program = [shutil.copy(BUILD / f"bin/example-{example}", cluster.prefix / "bin"), *EXAMPLES[example][device]]
    variables, layout = "OMP_NUM_THREADS=1", ["--ranks-per-node", 2]
    if device == "simulated":
        variables += f" GPUTRAIN_ACCELERATOR={shutil.copy(SIMULATOR, Path.cwd())}"
        layout = ["--gpus-per-node", 2]

    def submit():
        return cluster.submit(*layout, "--time", 30, "--", *program, variables=variables)

    job, stormy = submit()
    wait_until(lambda: status(stormy).get("step") or status(stormy)["state"] == "failed", timeout=300)
    cluster.shell(f"scancel --batch --signal=USR1 {job}")
    assert cluster.wait_for_end(job, stormy)["state"] == "finished" and cluster.job(job)["Restarts"] == "1"
    first, second = attempts(stormy)
    assert first["exit_code"] == 75 and 0 < first["saved_step"] == second["from_step"] < second["saved_step"]
    log = (stormy / f"logs/slurm-{job}.log").read_text()
    assert log.count("2 ranks over nccl, on a simulated accelerator" if device == "simulated" else "on the CPU") == 2

    job, calm = submit()
    assert cluster.wait_for_end(job, calm)["state"] == "finished"
    files = [{file.name: file.read_bytes() for file in run_dir.glob("*.safetensors")} for run_dir in (calm, stormy)]
    assert "model.safetensors" in files[0] and files[0] == files[1]
    assert figures(calm) == figures(stormy)
