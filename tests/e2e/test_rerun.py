"""`gputrain rerun`."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from harness import ROOT, TOOLS, need, read_json, run, started, status, wait_until
from small_runs import SCRIPT, contents, failed_run, fixture, script_run, steps


def rerun(*words, **options):
    return run("gputrain", "rerun", *words, **options)


def planned(*words, **options):
    line = shlex.split(rerun("--dry-run", *words, **options).stdout)
    return line[line.index("gputrain") + 1 :]


def seen(text):
    return json.loads(re.findall("started ({.*})", text)[-1])


def edit(file, **changes):
    merged = {**read_json(file), **changes}
    Path(file).write_text(json.dumps({key: value for key, value in merged.items() if value is not None}))


def test_a_change_makes_a_new_run_and_leaves_the_old_one_and_its_mirror_alone(tmp_path):
    note = "$(touch x) 'a\nb' ${HF_TOKEN}"
    options = ["--cpus-per-task=2", "--mirror=far", "--timeout=77s", "--on-finish=echo >>hooks"]
    script_run("runs/a", "--lr", "0.1", "--note", note, "--out=runs/a/out", options=options)
    before = contents("runs/a"), contents("far")
    Path("t.py").write_text(SCRIPT + "\n")
    result = rerun(tmp_path / "runs/a", "--", "--lr=0.01", cwd="home", env={"HF_TOKEN": "a-long-secret"})
    [new] = (tmp_path / "runs").glob("t-*")
    assert seen(result.stdout) == {
        "arguments": ["--lr", "0.01", "--note", note, f"--out={new}/out"],
        "from": 0,
        "version": "first",
        "folder": str(tmp_path),
    }
    for words in ("--lr 0.01 (was --lr 0.1)", "has no mirror and no --on-", f"old run started: {tmp_path}/t.py"):
        assert words in result.stderr
    assert {"--cpus-per-task=2", "--timeout=77s"} <= set(read_json(new / "run.json")["launch"]["options"])
    assert (contents("runs/a"), contents("far")) == before and Path("hooks").read_text() == "\n"
    for words in (
        ["--mirror=far/"],
        ["--run-dir=runs/a"],
        ["--run-dir=runs/a/b"],
        ["--run-dir=far/b"],
        ["--run-dir", new],
    ):
        rerun("runs/a", *words, "--", "--lr=1", code=2)
    Path("gputrain.conf").write_text("mirror = far\n")
    assert "belongs to the old run" in rerun("runs/a", "--", "--lr=1", code=2).stderr
    assert (contents("runs/a"), contents("far")) == before


def test_without_a_change_it_resumes_also_a_copy_and_leaves_a_live_or_finished_run_alone():
    failed_run("a", "--out", "a/out", "--key", "a-long-secret", env={"MY_TOKEN": "a-long-secret"})
    assert "MY_TOKEN" in rerun("a", code=2).stderr
    secret = {"MY_TOKEN": "a-long-secret"}
    shutil.copytree("a", "b")
    report = seen(rerun("b", env=secret).stdout)
    assert (report["from"], report["arguments"]) == (
        3,
        ["--out", str(Path("b/out").resolve()), "--key", "a-long-secret"],
    )
    assert "nothing to resume" in rerun("b", env=secret).stderr
    assert len(read_json("b/attempts.json")["attempts"]) == 2 and steps("a") == [1, 2, 3]
    assert "a-long-secret" not in Path("b/run.json").read_text() + rerun("a", "--dry-run", env=secret).stdout
    Path("hold").touch()
    with started("gputrain", "rerun", "a", env=secret) as process:
        wait_until(lambda: steps("a")[-1] == 4)
        assert "has not ended" in rerun("a", env=secret, code=2).stderr
        Path("hold").unlink()
        assert process.wait() == 0


def test_a_folder_that_the_old_run_wrote_to_is_not_shared_in_silence():
    Path("ck").mkdir()
    run("gputrain", "run", "--resumable", "--run-dir=cnn", "--", "true", "--ckpt-dir", "ck", "--model", "cnn")
    assert "also the old run's directory" in rerun("cnn", "--", "--lr=1", code=2).stderr
    assert "--ckpt-dir NEW_PLACE" in rerun("cnn", "--", "--model=cnn", code=2).stderr
    line = planned("cnn", "--", "--model=cnn", "--ckpt-dir=ck2")
    assert "--resumable" in line and line[-4:] == ["--ckpt-dir", "ck2", "--model", "cnn"]
    assert "--resumable" not in planned("cnn", "--without=resumable")
    run("gputrain", "run", "--run-dir=s", "--", "sh", "-c", 'echo "$@" >s/out', "sh")
    assert "write into the old one" in rerun("s", "--", "--lr=1", code=2).stderr
    assert "after two dashes" in rerun("s", "--lr", "1", code=2).stderr


def test_a_run_of_the_first_release_names_what_it_did_not_record(tmp_path):
    fixture("run-1", "a")
    assert "--directory" in rerun("a", "--", "steps=20", code=2).stderr
    result = rerun("a", "--directory=.", "--run-dir=b", "--dry-run", "--", "steps=20")
    assert result.stdout.endswith(
        f"={tmp_path}/b --gpus=0 --cpus-per-task=2 -- test-probe steps=20 save=5 samples=50\n"
    )
    assert "--container" in result.stderr
    edit("a/run.json", directory=str(tmp_path))
    edit("a/status.json", job_id="7")
    assert "--submit" in rerun("a", "--", "steps=20", code=2).stderr
    assert planned("a", "--submit", "--time=1h", "--", "steps=20")[0] == "submit"
    edit("a/status.json", job_id=None, world_size=0)
    Path("a/attempts.json").unlink()
    assert "--gpus" in rerun("a", "--", "steps=20", code=2).stderr
    assert "has not recorded its command" in rerun(fixture("own-loop-1", "c"), code=2).stderr


def test_the_job_script_of_the_first_release_gives_the_resources(tmp_path):
    old = fixture("run-1", "my run")
    script = (ROOT / "tests/fixtures/job.sbatch").read_text().replace("HERE", str(tmp_path))
    (old / "job.sbatch").write_text(script)
    edit(old / "run.json", directory=str(tmp_path))
    edit(old / "status.json", job_id="7")
    assert planned(old, "--mem=1G", "--", "steps=20")[2:-5] == [
        *("--job-name=cnn", "--nodes=2", "--ntasks-per-node=4", "--gpus-per-node=a100:4", "--cpus-per-task=4"),
        *("--time=08:00:00", "--partition=gpu", "--mail-type=END", "--module=cuda/13", "--mpi=pmix", "--mem=1G"),
    ]
    (old / "job.sbatch").write_text(script.replace("module load", "ulimit -n 4096\nmodule load"))
    assert "--template" in rerun(old, code=2).stderr


def test_the_stored_record_of_a_launch_is_read():
    assert planned(fixture("launch-1", "a"), "--directory=.")[2:] == ["--gpus=2", "--wait", "--", "python", "train.py"]
    edit("a/run.json", launch={"format_version": 2})
    assert "later gputrain" in rerun("a", code=2).stderr


def test_a_new_run_stays_out_of_the_sweep():
    run("gputrain", "sweep", "--run-dir=runs/s", "--set=lr=1,2", "--", "echo", "{lr}", "--seed=1")
    before = contents("runs/s")
    first = min(Path("runs/s").glob("*/run.json")).parent
    assert "1 --seed=2" in rerun(first, "--", "--seed=2").stdout
    assert contents("runs/s") == before and len(list(Path("runs").glob("echo-*/run.json"))) == 1


def test_the_trainer_gets_a_change_over_its_config_file_and_is_usable_after_cleaning():
    Path("a.conf").write_text("model = mlp\ndata = generated\nlr = 0.1\nrun-dir = a\ncheckpoint-every = 1\n")
    run("gputrain-train", "--config", "a.conf", "--max-steps", "3")
    before = contents("a")
    assert "--lr 0.01 (was 0.1 in a.conf)" in rerun("a", "--run-dir=b", "--", "--lr", "0.01").stderr
    assert read_json("b/run.json")["settings"] == {**read_json("a/run.json")["settings"], "lr": "0.01"}
    assert contents("a") == before
    run("gputrain", "clean", "--yes")
    assert steps("a") == steps("b") == [3]
    run("gputrain", "report", "a")
    run("gputrain-train", "--model", "mlp", "--data", "generated", "--weights", "a", "--evaluate")
    assert "resuming at step 3" in run("gputrain-train", "--config", "a.conf", "--max-steps", "4").stderr


@pytest.mark.slurm
def test_on_slurm_it_submits_the_same_resources_and_the_same_snapshot(cluster):
    Path("t.py").write_text("import lib\n")
    Path("lib.py").write_text(SCRIPT)
    Path("fail").touch()
    python = shutil.which("python")
    job, old = cluster.submit(
        "--snapshot", "--no-requeue", "--time=7", "--mem=300M", "--comment=a b", "--", python, "t.py", "--lr=1"
    )
    assert cluster.wait_for_end(job, old)["state"] == "failed"
    Path("fail").unlink()
    Path("lib.py").write_text(SCRIPT.replace("first", "second"))

    def follow(words):
        answer = json.loads(cluster.shell(f"gputrain rerun --json {words}").stdout)
        asked = cluster.job(answer["job_id"])
        assert (asked["TimeLimit"], asked["MinMemoryNode"], asked["Comment"]) == ("00:07:00", "300M", "a")
        folder = Path(answer["run_dir"])
        assert cluster.wait_for_end(answer["job_id"], folder)["state"] == "finished"
        return folder, seen((folder / f"logs/slurm-{answer['job_id']}.log").read_text())

    before = contents(old)
    new, report = follow(f"{job} -- --lr 2")
    assert (report["version"], report["arguments"], report["from"]) == ("first", ["--lr=2"], 0)
    assert contents(old) == before and str(old) not in (new / "job.sbatch").read_text()
    edit(old / "run.json", launch=None)  # as the first release left it
    same, report = follow(str(old))
    assert (same, report["version"], report["from"]) == (old, "first", 3)

    job, queued = cluster.submit("--hold", "--", "true")
    for variables in ("", "PATH=$(dirname $(type -P gputrain))"):  # the second cannot ask Slurm
        assert "has not ended" in cluster.shell(f"{variables} gputrain clean --yes {queued}", code=1).stdout
    assert status(queued)["state"] == "queued"


@pytest.mark.slurm
def test_on_slurm_a_run_of_a_sweep_or_an_array_keeps_its_snapshot_and_its_index(cluster):
    Path("t.py").write_text("import os, sys; print('first', sys.argv[1:], os.environ.get('SLURM_ARRAY_TASK_ID'))")
    program = f"--snapshot --time=7 -- {shutil.which('python')} t.py"
    cluster.shell(f"gputrain sweep --run-dir=runs/s --set=lr=1,2 --submit --wait {program} --lr={{lr}}")
    job, array = cluster.submit("--array=3", *program.split(), "--lr=1")
    cluster.wait_for_end(job)
    Path("t.py").write_text("raise SystemExit(1)")
    edit("runs/s/lr=2/run.json", launch=None)  # as the first release left it
    before = contents("runs/s"), contents(array)
    olds = {"runs/s/lr=1": None, "runs/s/lr=2": None, array / "task-3": 3}
    answers = [json.loads(cluster.shell(f"gputrain rerun --json {old} -- --lr 5").stdout) for old in olds]
    for answer, index in zip(answers, olds.values(), strict=True):
        cluster.wait_for_end(answer["job_id"])
        [log] = Path(answer["run_dir"]).glob("logs/slurm-*")
        assert f"first ['--lr=5'] {index}" in log.read_text()
        assert "--time=00:07:00" in (log.parents[1] / "job.sbatch").read_text()
    assert (contents("runs/s"), contents(array)) == before


@pytest.mark.long
def test_a_script_with_overrides_and_gputrain_run_is_changed_resumed_and_cleaned():
    Path("t.py").write_text("""
import os, sys, gputrain, torch

config = dict(word.lstrip("+").split("=") for word in sys.argv[1:])
os.makedirs(config["hydra.run.dir"], exist_ok=True)
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), float(config["lr"]))
run = gputrain.Run(model, optimizer, checkpoint_steps=1)
for epoch in run.epochs(1):
    for batch in run.batches(torch.utils.data.DataLoader(torch.ones(6, 1))):
        model(batch).sum().backward()
        optimizer.step()
        assert run.step < 4 or not os.path.exists("fail")
print("trained with", config["lr"])
""")
    Path("fail").touch()
    run("gputrain", "run", "--run-dir=a", "--", "python", "t.py", "+lr=0.1", "hydra.run.dir=a/hydra", code=1)
    Path("fail").unlink()
    before = contents("a")
    assert "trained with 0.5" in rerun("a", "--run-dir=b", "--", "lr=0.5").stdout
    assert contents("a") == before and Path("b/hydra").exists()
    assert "trained with 0.1" in rerun("a").stdout and read_json("a/attempts.json")["attempts"][1]["from_step"] > 0
    newest = steps("a")[-1]
    run("gputrain", "clean", "--yes", "a", code=1)
    assert steps("a") == [newest]


def test_hydra_gets_the_new_value_and_the_new_directory():
    need((TOOLS / "python").exists(), "Hydra")
    Path("t.py").write_text("import hydra\nhydra.main(version_base=None)(lambda config: print(config))()\n")
    run("gputrain", "run", "--run-dir=a", "--", TOOLS / "python", "t.py", "+lr=0.1", "+n=[1,2]", "hydra.run.dir=a")
    before = contents("a")
    assert "{'lr': 0.5, 'n': [1, 2]}" in rerun("a", "--run-dir=b", "--", "lr=0.5").stdout
    assert contents("a") == before and Path("b/.hydra").exists()
