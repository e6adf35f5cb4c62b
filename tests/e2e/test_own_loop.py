"""gputrain::Run, for a C++ program with a loop of its own."""

import json
import re
import shutil
from pathlib import Path

import pytest
from harness import ROOT, largest_difference, metrics, run, started, status, wait_until, weights


def launch(ranks, run_dir, *words, options=(), program="test-own_loop"):
    return ["gputrain", "run", "--ranks", ranks, "--run-dir", run_dir, *options, "--", program, *words]


def stop_when_it_trains(command, run_dir, **options):
    with started(*command, **options) as launcher:
        wait_until(lambda: status(run_dir).get("step") or launcher.poll() is not None)
        said = run("gputrain", "stop", run_dir).stderr
        assert launcher.wait(60) == 75
    assert "will save and stop" in said
    now = status(run_dir)
    assert now["state"] == "stopped" and now["checkpoint_step"] == now["step"] > 0
    return now["step"]


def outcome(run_dir, result):
    """Everything that must not depend on interruptions."""
    last = sorted(Path(run_dir).glob("checkpoints/step-*"))[-1]
    files = {file.name: file.read_bytes() for file in last.glob("*.safetensors")}
    lines = [
        {name: value for name, value in line.items() if not re.match("time|gpu", name)} for line in metrics(run_dir)
    ]
    assert Path(run_dir, "model.safetensors").read_bytes() == files["model.safetensors"]
    return files, lines, sorted(re.findall("rank . ends.*", result.stdout))


ANY_ARGUMENTS = ["--accept-changes"]


def check_exact_resume(command):
    words = ["steps=80", "noise=own", "save=9"]
    calm = outcome("calm", run(*command("calm", *words)))
    assert "saved step" in run(*command("stormy", *words, "stop=3"), code=75).stderr
    run(*command("stormy", *words, "kill=70"), code=137)
    assert outcome("stormy", run(*command("stormy", *words))) == calm
    again = run(*command("stormy", *words))
    assert "nothing to train" in again.stderr and outcome("stormy", again) == calm
    lines = calm[1]
    assert [line["step"] for line in lines] == list(range(81)) and lines[0]["baseline"] == 1 and lines[-1]["test"] == 2
    assert lines[-1]["lr"] < lines[1]["lr"] / 100 and lines[-1]["loss"] < lines[1]["loss"]
    assert len({line.split("ends")[1] for line in calm[2]}) == len(calm[2]) > 0


def test_every_kind_of_object_resumes_exactly_after_a_stop_and_a_kill():
    check_exact_resume(lambda run_dir, *words: launch(2, run_dir, *words, options=ANY_ARGUMENTS))


@pytest.mark.gpu
@pytest.mark.long_when_simulated
def test_they_do_so_on_gpus(gpu):
    def command(run_dir, *words):
        line = gpu.command(2, run_dir, "test-own_loop", *words)
        return line[:2] + ANY_ARGUMENTS + line[2:]

    check_exact_resume(command)


def test_it_resumes_on_other_numbers_of_ranks():
    words = ["steps=80", "plain=1"]
    run(*launch(1, "calm", *words))
    run(*launch(2, "moved", *words, "stop=3"), code=75)
    run(*launch(3, "moved", *words, options=ANY_ARGUMENTS))
    assert largest_difference(weights("calm"), weights("moved")) < 1e-9

    run(*launch(1, "own", "noise=own", "stop=3"), code=75)
    draws = re.findall(r"draws (\S+)", run(*launch(3, "own", "noise=own", options=ANY_ARGUMENTS)).stdout)
    assert len(set(draws)) == 3


def test_stop_status_mirror_and_report():
    command = launch(1, "run", "steps=100000", "pace=0.01", "seconds=0.3", "leave=300", options=["--mirror", "far"])
    step = stop_when_it_trains(command, "run")
    assert len(list(Path("run/checkpoints").glob("step-*"))) > 1
    assert f"{step}/100000" in run("gputrain", "status", "run").stdout
    assert json.loads(run("gputrain", "report", "--json", "run").stdout)[0]["loss"] == metrics("run")[-1]["loss"]
    shutil.rmtree("run")
    assert f"resuming at step {step} " in run(*command).stderr
    assert status("run").items() >= {"state": "finished", "step": 300}.items()
    assert "nothing to train" in run(*command).stderr and metrics("run")[-1]["step"] == 300


def test_stop_promises_no_save_to_a_program_without_a_run():
    with started(*launch(1, "run", "-c", "touch begun; sleep 200", program="sh")) as launcher:
        wait_until(Path("begun").exists)
        said = run("gputrain", "stop", "run").stderr
        launcher.wait(60)
    assert "will save" not in said and "without a save" in said


def test_a_stopped_run_is_not_finished_although_the_program_returns_zero():
    run(*launch(1, "run", "stop=3", "mistake=no finish"), code=75)
    assert status("run")["state"] == "stopped"


def test_changes_are_refused_until_they_are_accepted():
    run(*launch(1, "run", "steps=10"))
    assert "--accept-changes" in run(*launch(1, "run", "steps=12"), code=2).stderr
    refused = run("test-own_loop", "lr=0.04", env={"GPUTRAIN_RUN_DIR": "run"}, code=2).stderr
    assert re.search(r"lr=0.02 .* is now .*lr=0.04 .*\n.*--accept-changes", refused)
    assert "another model's" in run(*launch(1, "run", "width=5", options=ANY_ARGUMENTS), code=2).stderr
    run(*launch(1, "run", "steps=12", "lr=0.04", options=ANY_ARGUMENTS))
    assert [line["lr"] for line in metrics("run")[-3:]] == [0.01, 0.02, 0.02]


@pytest.mark.parametrize(
    "word, ranks, code, words",
    [
        ("mistake=no model", 1, 2, "that Run was not given"),
        ("mistake=own optimizer", 1, 2, "not one of LibTorch's own optimizers"),
        ("mistake=same name", 1, 2, "two objects named 'total'"),
        ("mistake=two runs", 1, 2, "has made a Run"),
        ("mistake=late group", 1, 2, "other parameters than when Run was made"),
        ("mistake=plain backward", 2, 0, "the ranks have different values of model.0."),
        ("nan=5", 2, 1, "the loss is not a number at step 5"),
    ],
)
def test_a_mistake_is_named(word, ranks, code, words):
    assert words in run(*launch(ranks, "run", "steps=6", word), code=code).stderr


def test_without_the_launcher_a_loop_that_is_left_unfinished_is_not_called_finished():
    result = run("test-own_loop", "leave=3", "mistake=no finish", env={"GPUTRAIN_RUN_DIR": "run"})
    assert "has not called Run::finish" in result.stderr and status("run")["state"] == "stopped"


def test_under_the_launcher_it_is_not_either():
    run(*launch(1, "run", "leave=3", "mistake=no finish", options=["--on-finish", "touch done"]), code=75)
    assert status("run").items() >= {"state": "stopped", "step": 2}.items() and not Path("done").exists()


def test_a_run_follows_the_options_of_a_command_line():
    loop = ["test-fits", "--plan", "loop", "--run-dir", "run", "--checkpoint-every", 4, "--keep-checkpoints", 2]
    assert "warning" not in run(*loop).stderr
    assert sorted(path.name for path in Path("run/checkpoints").glob("step-*")) == ["step-00000016", "step-00000020"]
    changed = [*loop, "--max-steps", 24, "--batch-size", 4, "--logs", "other"]
    refused = run(*changed, code=2).stderr
    assert 'batch-size was "8" and is now "4"' in refused and 'logs was "" and is now "other"' in refused
    assert "resuming at step 20 of 24" in run(*changed, "--accept-change", "batch-size,logs").stderr


@pytest.mark.parametrize(
    "plan, mistake, code, words",
    [
        ("loop", "no-optimizer", 0, "0.bias is being trained, but by no optimizer that Run was given"),
        ("loop", "no-model", 0, "a model that Run was not given is being trained"),
        ("fit-then-loop", "no-name", 2, "give that a fit_name"),
        ("loop-then-fit", "none", 2, "make the fit before the Run"),
    ],
)
def test_training_that_would_not_be_saved_is_named(plan, mistake, code, words):
    assert (
        run("test-fits", "--plan", plan, "--mistake", mistake, "--run-dir", "run", code=code).stderr.count(words) == 1
    )


def test_a_run_can_follow_a_named_fit():
    def both(run_dir, *words, code=0, options=ANY_ARGUMENTS):
        line = ["--plan", "fit-then-loop", "--max-steps", 100, "--eval-every", 100, *words]
        return run(*launch(2, run_dir, *line, options=options, program="test-fits"), code=code)

    both("calm")
    both("stormy", "--signal-at", 3, code=75)
    assert status("stormy")["fit"] == "first"
    both("stormy", "--signal-fit", 2, "--signal-at", 3, code=75)
    assert "fit" not in status("stormy") and status("stormy")["step"] < 100
    assert "other arguments" in both("stormy", code=2, options=[]).stderr
    assert "resuming at step" in both("stormy").stderr and status("stormy")["state"] == "finished"
    assert Path("stormy/model.safetensors").read_bytes() == Path("calm/model.safetensors").read_bytes()
    assert largest_difference(weights("calm"), weights("calm/fits/first")) > 0


@pytest.mark.long
def test_a_rank_that_leaves_the_loop_alone_says_so():
    command = launch(2, "run", "--plan", "loop", "--finish-at", 5, options=["--timeout", "15s"], program="test-fits")
    assert "rank 1 has left the loop at step 5, and waits for the others" in run(*command, code=1).stderr


def test_a_step_that_sleeps_is_a_hang_and_one_that_computes_is_not():
    result = run(*launch(1, "run", "busy=2", "hang=4", options=["--timeout", "1s"]), code=1)
    assert "at step 4 in the program's loop, has made no progress" in result.stderr


def test_plan_and_doctor_try_it():
    program = ["--", "test-own_loop", "steps=100000", "pace=0.005"]
    made = json.loads(run("gputrain", "plan", "--json", "--trial-time", "0.3s", *program).stdout)
    assert made["total_steps"] == 100000 and made["step_seconds"] >= 0.005 and made["checkpoint_bytes"] > 0
    assert re.search(r"ok +resume +it goes on from step", run("gputrain", "doctor", *program, code=None).stdout)


def test_the_first_stored_format_still_resumes():
    """The fixture is a run of `test-own_loop steps=5`; expected.safetensors is that run at step 20."""
    shutil.copytree(ROOT / "tests/fixtures/own-loop-1", "run")
    assert "resuming at step 5" in run(*launch(1, "run", "steps=20", options=ANY_ARGUMENTS)).stderr
    assert largest_difference(weights("run"), weights("run", "expected.safetensors")) < 1e-5


def test_the_gan_learns_and_resumes_exactly():
    assert len((ROOT / "apps/examples/gan.cpp").read_text().splitlines()) < 100
    calm = run(*launch(2, "calm", 600, program="example-gan"))
    assert "warning" not in calm.stderr.lower()
    command = launch(2, "stormy", 600, program="example-gan")
    with started(*command) as launcher:
        wait_until(lambda: Path("stormy/metrics.jsonl").exists() and Path("stormy/metrics.jsonl").read_text())
        run("gputrain", "stop", "stormy")
        assert launcher.wait(60) == 75
    assert outcome("stormy", run(*command)) == outcome("calm", calm)
    distances = [line["distance_from_ring"] for line in metrics("calm")]
    assert distances[-1] < distances[0] / 3
