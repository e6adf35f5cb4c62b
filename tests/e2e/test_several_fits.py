"""Several fits in one program, under one run directory."""

import json
import shutil
from pathlib import Path

import pytest
from harness import BUILD, ROOT, largest_difference, metrics, read_json, run, started, status, wait_until, weights

MEMBERS = ["", "fits/2", "fits/3"]


def launch(run_dir, *options, ranks=1, launcher=(), code=0):
    command = ["gputrain", "run", "--ranks", ranks, "--run-dir", run_dir, *launcher, "--", "test-fits", *options]
    return run(*command, code=code)


def fits_in(result):
    """Whether each has finished, its step, its folder, and the sum of the model's weights afterwards."""
    lines = [line.split()[1:] for line in result.stdout.splitlines() if line.startswith("fit ")]
    return [(finished == "1", int(step), folder, float(total)) for finished, step, folder, total in lines]


def results(run_dir, folders=MEMBERS):
    names = ("model.safetensors", "best.safetensors")
    return [Path(run_dir, folder, name).read_bytes() for folder in folders for name in names]


def test_an_ensemble_has_three_members_and_resumes_in_any_of_them():
    ensemble = ["--plan", "ensemble", "--metrics", "random"]
    whole = fits_in(launch("whole", *ensemble))
    assert [fit[:3] for fit in whole] == [(True, 20, "whole"), (True, 20, "2"), (True, 20, "3")]
    assert len({fit[3] for fit in whole}) == 3
    assert all(metrics(Path("whole", member))[-1]["step"] == 20 for member in MEMBERS)

    # The program takes no notice of a stop, and returns 0.
    stopped = launch("pieces", *ensemble, "--signal-at", 7, code=75)
    assert [fit[:2] for fit in fits_in(stopped)] == [(False, 7), (False, 0), (False, 0)]
    assert status("pieces")["state"] == "stopped" and not Path("pieces/fits").exists()
    launch("pieces", *ensemble, "--signal-fit", 2, "--signal-at", 12, code=75)
    assert "fit 2: 12/20" in run("gputrain", "status", "pieces").stdout
    (row,) = json.loads(run("gputrain", "status", "--json", "pieces").stdout)
    assert [(fit["name"], fit["checkpoint_step"]) for fit in row["fits"]] == [("1", 20), ("2", 12)]
    assert [fit[3] for fit in fits_in(launch("pieces", *ensemble))] == [fit[3] for fit in whole]
    assert results("pieces") == results("whole")
    # What tells a requeue that an attempt has got further.
    attempts = read_json("pieces/attempts.json")["attempts"]
    assert [(attempt["from_step"], attempt["saved_step"]) for attempt in attempts] == [(0, 7), (7, 32), (32, 60)]

    again = launch("whole", *ensemble)
    assert fits_in(again) == whole and again.stderr.count("nothing to train") == 3
    alone = run("test-fits", *ensemble)
    assert [fit[3] for fit in fits_in(alone)] == [fit[3] for fit in whole] and len(list(Path("runs").iterdir())) == 1


def test_a_stop_that_the_program_asks_for_ends_one_member_alone():
    fits = fits_in(launch("run", "--plan", "ensemble", "--request-at", 20, "--no-eval", ranks=2))
    assert [fit[:2] for fit in fits] == [(True, 20)] * 3 and len({fit[3] for fit in fits}) == 3
    fits = fits_in(launch("early", "--plan", "ensemble", "--request-at", 3))
    assert [fit[:3] for fit in fits] == [(False, 3, "early"), (True, 20, "2"), (True, 20, "3")]


def test_a_second_call_that_goes_on_with_the_same_fit_stays_one_fit():
    (whole,) = fits_in(launch("whole"))
    longer = fits_in(launch("longer", "--plan", "longer", "--first-steps", 10))
    assert longer[1] == (True, 20, "longer", whole[3]) and not Path("longer/fits").exists()
    stopped, resumed, done, reset = fits_in(launch("run", "--plan", "one-trainer", "--request-at", 3))
    assert stopped[:2] == (False, 3) and resumed == done == (True, 20, "run", whole[3])
    assert reset[:3] == (True, 20, "2") and reset[3] != whole[3]


def test_a_stage_starts_from_the_one_before_and_notices_when_that_changes():
    stages = ["--plan", "stages", "--first-steps"]
    launch("whole", *stages, 10, ranks=2)
    assert (weights("whole/fits/2")["0.weight"] != weights("whole")["0.weight"]).all()
    launch("run", *stages, 10, "--signal-fit", 2, "--signal-at", 1, ranks=2, code=75)
    launch("run", *stages, 10, ranks=2)
    assert results("run", MEMBERS[:2]) == results("whole", MEMBERS[:2])

    assert "earlier-fit was" in launch("run", *stages, 15, code=2).stderr
    assert "--fit 2" in run("gputrain", "checkpoints", "run", "--rewind", 0, code=2).stderr
    run("gputrain", "checkpoints", "run", "--fit", 2, "--rewind", 0)
    assert [fit[:2] for fit in fits_in(launch("run", *stages, 15))] == [(True, 15), (True, 20)]


@pytest.mark.parametrize("plan, folders", [("ensemble", MEMBERS), ("folds", ["fits/fold-0", "fits/fold-1"])])
def test_the_mirror_brings_back_every_fit(plan, folders):
    mirror = ["--mirror", Path("far").resolve()]
    program = ["--plan", plan, "--max-steps", 5]
    launch("whole", *program)
    launch("run", *program, "--signal-fit", 2, "--signal-at", 3, launcher=mirror, code=75)
    assert status("run")["mirror"]["step"] == 8 and "up to date" in run("gputrain", "status", "run").stdout
    assert "another run" in launch("whole", *program, launcher=mirror, code=2).stderr
    shutil.rmtree("run")
    restored = launch("run", *program, launcher=mirror).stderr
    assert "nothing to train" in restored and "resuming at step 3 of 5" in restored
    assert results("run", folders) == results("far", folders) == results("whole", folders)
    assert len(read_json("run/attempts.json")["attempts"]) == 2


def test_a_fit_s_folder_can_be_told_to_stop():
    with started("test-fits", "--plan", "ensemble", "--pace", 0.5, "--run-dir", "run") as program:
        wait_until(lambda: status("run").get("fit"))
        run("gputrain", "stop", "run/fits/2")
        program.wait(60)
    assert status("run")["state"] == "stopped" and not Path("run/fits/3").exists()


@pytest.mark.slurm
@pytest.mark.long
def test_a_requeue_goes_on_in_a_later_fit(cluster, prefix):
    shutil.copy(BUILD / "bin/test-fits", prefix / "bin")
    ensemble = ["--plan", "ensemble", "--max-steps", 200]
    limits = ["--ranks-per-node", 2, "--time", 30, "--max-attempts", 1]
    job, run_dir = cluster.submit(*limits, "--", "test-fits", *ensemble, "--pace", 0.3)
    for attempt in (1, 2):  # the second saves nothing at the top of the run directory
        wait_until(lambda: [status(run_dir).get(key) for key in ("attempt", "fit")] == [attempt, "2"])  # noqa: B023
        saved = status(run_dir)["step"]
        wait_until(lambda: status(run_dir).get("fit") and status(run_dir)["step"] > saved)  # noqa: B023
        cluster.admin("scontrol", "update", f"JobId={job}", "EndTime=now+2")
    wait_until(lambda: status(run_dir).get("attempt") == 3, timeout=200)
    Path("hurry").touch()
    assert cluster.wait_for_end(job, run_dir)["state"] == "finished"
    launch("calm", *ensemble, ranks=2)
    assert results(run_dir) == results("calm")


def test_two_fits_cannot_have_one_name():
    assert "'fold-0' already" in run("test-fits", "--plan", "same-name", code=2).stderr


def test_a_stored_run_with_several_fits_is_listed_and_resumes():
    """The fixture is a mirror, which has the layout of a run directory. It was stopped in its second fit."""
    shutil.copytree(ROOT / "tests/fixtures/fits-1", "far")
    listed = json.loads(run("gputrain", "checkpoints", "far", "--verify", "--json").stdout)
    assert [(entry["fit"], entry["step"]) for entry in listed] == [("1", 5), ("2", 3)]
    run("gputrain", "checkpoints", "far", "--fit", 2, "--export", "second.safetensors")
    assert Path("second.safetensors").read_bytes() == Path(listed[1]["path"], "model.safetensors").read_bytes()
    assert "choose one of: 1, 2" in run("gputrain", "checkpoints", "far", "--fit", 3, code=2).stderr
    launch("run", "--plan", "ensemble", "--max-steps", 5, launcher=["--mirror", Path("far").resolve()])
    assert largest_difference(weights("run/fits/3"), weights("far", "expected.safetensors")) < 1e-5


@pytest.mark.gpu
def test_an_ensemble_resumes_exactly_on_gpus(gpu):
    ensemble = ["test-fits", "--plan", "ensemble", "--deterministic"]
    gpu.run(2, "whole", *ensemble)
    gpu.run(2, "run", *ensemble, "--signal-fit", 2, "--signal-at", 1, code=75)
    gpu.run(2, "run", *ensemble)
    assert results("run") == results("whole") and len(set(results("run")[::2])) == 3
