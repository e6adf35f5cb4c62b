"""Sweeps: what reaches the program, the table, random search and successive halving."""

import csv
import io
import json
import shutil
from pathlib import Path
from shlex import split

import pytest
from browser import evaluate
from harness import ROOT, TOOLS, gpus, metrics, need, read_json, run, started, status, wait_until
from language_data import tiny_tokenizer, write_token_file
from language_models import random_records, write_random_model

SWEEP = ["gputrain", "sweep", "--gpus", 0, "--run-dir", "sweep"]
TRAIN = split("gputrain-train --model mlp --data generated")
# Logs its first argument as val/f1, and then half of that.
SCORE = """
import sys, gputrain
for step in (1, 2):
    gputrain.log(step, **{"val/f1": float(sys.argv[2]) / step, "gap": float(sys.argv[2])})
"""
# Its curve is its arguments. It waits at each comparison, so that no test depends on how soon it is paused.
CLIMBS = """
import os, pathlib, sys, time, gputrain
curve = [float(value) for value in sys.argv[2].split("_")]
folder = gputrain.latest_checkpoint()
for step in range(int(folder.name[5:]) + 1 if folder else 1, len(curve) + 1):
    while step == 2 and pathlib.Path("hold").exists() and not gputrain.should_stop():
        pathlib.Path("held").touch()
        time.sleep(0.02)
    if gputrain.should_stop():
        sys.exit(75)
    with gputrain.checkpoint(step) as folder:
        (folder / "state").write_text("")
        gputrain.log(step, score=curve[step - 1])
    may_hurry = pathlib.Path("hurry").exists() and curve[-1] == 8
    while step in (1, 2) and not may_hurry and not gputrain.should_stop():
        time.sleep(0.02)
"""
CURVES = "curve=1_9_9_9,4_5_5_5,3_6_7_8,2_9_9_9"


def table(*options):
    return json.loads(run("gputrain", "sweep", "--table", "sweep", "--json", *options).stdout)


def names(rows):
    return [Path(row["run_dir"]).name for row in rows]


def test_settings_arrive_as_typed():
    Path("list").write_bytes(b'opt="a b", tag=try#1  # why\ropt=\'x,y\' tag="$(touch hit)"\r')
    show = "import json, sys; json.dump(sys.argv[2:], open(sys.argv[1] + '/got', 'w'))"
    options = ["--list", "list", "--set", "layers=[8,8],[16,16]", "--set", "seed=1", "--parallel", 2]
    result = run(*SWEEP, *options, "--", "python", "-c", show, "{run_dir}", "run_${seed}")
    assert sorted(read_json(file) for file in Path("sweep").glob("*/got")) == [
        ["run_${seed}", "--opt", opt, "--tag", tag, "--layers", layers, "--seed", "1"]
        for opt, tag in (("a b", "try#1"), ("x,y", "$(touch hit)"))
        for layers in ("[16,16]", "[8,8]")
    ]
    assert "no dollar sign" in result.stderr and "layers=[8,8] opt='a b'" in result.stdout


@pytest.mark.parametrize(
    ("program", "reaches"),
    [
        ("sh -c 'python reads.py'", False),
        ("""sh -c 'python reads.py "$@"'""", False),
        ("""sh -c 'python reads.py "$@"' sh""", True),
        ("bash deaf.sh", False),
        ("./deaf.sh", False),
        ("bash passes.sh", True),
        ("python deaf.py", False),
        ("python -m deaf", False),
        ("torchrun deaf.py", False),
        ("env LR={lr} python deaf.py", True),
        ("python reads.py", True),
        ("python imports.py", True),
        ("python installed.py", True),
    ],
)
def test_a_sweep_whose_settings_cannot_reach_the_program_does_not_run(program, reaches):
    files = {
        "deaf.sh": "#!/bin/sh\nsource env/bin/activate\npython reads.py\n",
        "passes.sh": 'python reads.py "$@"',
        "deaf.py": "import torch\nlr = 0.1",
        "reads.py": "import argparse",
        "imports.py": "import reads",
        "installed.py": "from lab_tools import main",
    }
    for name, text in files.items():
        Path(name).write_text(text)
        Path(name).chmod(0o755)
    options = ["--dry-run"] if reaches else []
    result = run(*SWEEP, *options, "--set", "lr=1,2", "--", *split(program), code=0 if reaches else 2)
    assert ("lr cannot reach the program" in result.stderr) != reaches and not Path("sweep").exists()


@pytest.mark.parametrize(
    ("words", "warns"),
    [
        ("train.py --name run-{lr}", True),
        ("other.py --output-dir=results/lr={lr}", True),
        ("other.py --output-dir results/lr={lr}", True),
        ("train.py --name run-{lr} --lr {lr}", False),
        ("other.py --out results/{lr} --learning-rate={lr}", False),
        ("other.py --config configs/{lr}.yaml", False),
    ],
)
def test_a_setting_that_only_labels_the_runs_gets_a_warning(words, warns):
    Path("train.py").write_text('import argparse\nargparse.ArgumentParser().add_argument("--lr")')
    Path("other.py").write_text("import argparse")
    result = run(*SWEEP, "--dry-run", "--set", "lr=1,2", "--", "python", *split(words))
    assert ("add --lr {lr} to the command" in result.stderr) == warns


def test_a_run_that_has_diverged_is_not_ranked_by_its_last_good_value():
    script = "import sys, gputrain\ngputrain.log(1, val_loss=0.1)\ngputrain.log(2, val_loss=float(sys.argv[2]))"
    Path("train.py").write_text(script)
    run(*SWEEP, "--set", "end=nan,0.5", "--", "python", "train.py")
    assert [(row["settings"]["end"], row.get("val_loss")) for row in table()] == [("0.5", 0.5), ("nan", None)]
    rows = table("--metric", "val_loss:min")
    assert {row["settings"]["end"]: (row["best"], row.get("last")) for row in rows} == {
        "0.5": (0.1, 0.5),
        "nan": (0.1, None),
    }


def test_a_switch_of_the_trainer_is_swept_and_a_wrong_setting_starts_nothing():
    trainer = [*TRAIN, "--recompute", "--max-steps", 1, "--no-eval"]
    assert "--rl" in run(*SWEEP, "--set", "rl=1,2", "--", *trainer, code=2).stderr and not Path("sweep").exists()
    result = run(*SWEEP, "--set", "recompute=true,false", "--", *trainer)
    assert result.stdout.count("finished") == 2
    for value in ("true", "false"):
        assert read_json(f"sweep/recompute={value}/run.json")["command"][-2:] == ["--recompute", value]


HYDRA = """
import json, hydra, omegaconf
@hydra.main(version_base=None, config_path=".", config_name="main")
def main(config):
    folder = hydra.core.hydra_config.HydraConfig.get().runtime.output_dir
    json.dump(omegaconf.OmegaConf.to_container(config, resolve=True), open(folder + "/got", "w"))
main()
"""


@pytest.mark.parametrize(
    "program",
    [
        "{} train.py seed=0 name=run_${{seed}}",
        "{} train.py name=run_${{seed}} hydra.run.dir={{run_dir}}",
        """sh -c '{} train.py name=run_\\${{seed}} hydra.run.dir=$GPUTRAIN_RUN_DIR "$@"' sh""",
    ],
)
def test_hydra_gets_its_overrides_and_the_run_directory(program):
    need((TOOLS / "python").exists(), "Hydra")
    Path("train.py").write_text(HYDRA)
    Path("main.yaml").write_text("model: {layers: [1]}\nseed: 0\nname: none\ntag: none\n")
    settings = ["model.layers=[8,8],[16,16]", "seed=3", "tag=try#1=\u00e9", "+new='1'"]
    run(*SWEEP, *(f"--set={text}" for text in settings), "--", *split(program.format(TOOLS / "python")))
    assert sorted((read_json(f"{row['run_dir']}/got") for row in table()), key=str) == [
        {"model": {"layers": [width, width]}, "seed": 3, "name": "run_3", "tag": "try#1=\u00e9", "new": "1"}
        for width in (16, 8)
    ]


def test_the_table_needs_only_the_folder_and_ranks_by_any_metric():
    Path("score.py").write_text(SCORE)
    hostile = '=HYPERLINK("x"), <b>'
    Path("list").write_text(f"x=0.25 note='{hostile}'\nx=0.75 note=-1\nx=0.5 note=@a\n")
    command = ["--list", "list", "--", "python", "score.py"]
    result = run(*SWEEP, "--metric", "val/f1", *command)
    assert "a higher val/f1 counts as better" in result.stderr and "HIGHEST val/f1" in result.stdout
    Path("sweep").rename("moved")
    assert "started" not in run(*SWEEP, "--run-dir", "moved", *command).stderr
    Path("moved").rename("sweep")
    assert run("gputrain", "sweep", "--table", "--run-dir", "sweep").stdout == result.stdout
    assert [(row["best"], row["best_step"], row["last"]) for row in table()] == [
        (x, 1, x / 2) for x in (0.75, 0.5, 0.25)
    ]
    assert [row["best"] for row in table("--metric", "val/f1:min")] == [0.125, 0.25, 0.375]
    look = ["gputrain", "sweep", "--table", "sweep"]
    assert "gap:max or gap:min" in run(*look, "--metric", "gap", code=2).stderr
    assert "one of: gap, val/f1" in run(*look, "--metric", "val_f1:max", code=2).stderr
    rows = list(csv.DictReader(io.StringIO(run(*look, "--csv").stdout)))
    assert [(row["best val/f1"], row["note"]) for row in rows] == [
        ("0.75", "-1"),
        ("0.5", "'@a"),
        ("0.25", "'" + hostile),
    ]

    run("gputrain", "run", "--run-dir", "alone", "--", "true")
    lines = run("gputrain", "status").stdout.splitlines()
    assert lines[1].startswith("alone") and lines[2] == f"sweep {Path.cwd()}/sweep: 3 finished"
    assert [line[:7] for line in lines[3:]] == ["  note="] * 3

    assert result.stdout in run("gputrain", "report", "sweep").stdout
    cells = "[...document.querySelector('section').querySelectorAll('tr')].map((row) => row.textContent)"
    rows, markup = evaluate("report.html", f"[{cells}, document.querySelectorAll('b').length]")
    assert "HIGHEST val/f1" in rows[0] and "0.7500" in rows[1] and hostile in rows[3] and markup == 0


def test_a_metric_that_was_never_logged_is_an_error_and_stops_a_halving():
    Path("score.py").write_text(SCORE)
    command = ["--set", "x=1,2", "--", "python", "score.py"]
    assert "one of: gap, val/f1" in run(*SWEEP, "--metric", "f1", "--halving", 1, *command, code=2).stderr
    assert [row["state"] for row in table("--metric", "gap:max")] == ["finished", "not started"]


def test_a_random_search_finds_its_runs_again_and_can_grow():
    search = [*SWEEP, "--set", "lr=log:1e-4..1e-1", "--set", "n=int:1..9", "--random"]
    assert run(*search, 2, "--", "true").stderr.count("started") == 2
    assert run(*search, 3, "--", "true").stderr.count("started") == 1
    assert run(*search, 3, "--random-seed", 1, "--dry-run", "--", "true").stdout.count("true --lr") == 3
    assert len(table()) == 3


def test_a_run_that_finished_under_another_command_is_not_taken_for_done():
    run(*SWEEP, "--set", "a=1,2", "--", "true")
    waits = ["--set", "a=1,2", "--", "sh", "-c", "touch began-{a}; until [ -e go ]; do sleep 0.02; done"]
    with started(*SWEEP, *waits) as sweep:
        wait_until(Path("began-1").exists)
        sweep.terminate()
        sweep.wait(60)
    Path("go").touch()
    run(*SWEEP, *waits)
    assert Path("began-2").exists() and "started" not in run(*SWEEP, *waits).stderr


def test_the_reason_is_shown_when_a_run_is_refused_before_it_has_a_log():
    refusal = run(*SWEEP, "--gpus", 3, "--set", "a=1", "--", "true", env=gpus({}), code=2).stderr
    assert "exited with code 2: 3 GPUs" in refusal


def test_a_detached_sweep_is_stopped_as_a_whole():
    command = [*SWEEP, "--detach", "--set", "a=1,2,3", "--", "sh", "-c", "touch began-{a}; exec sleep 60"]
    try:
        assert "in the background" in run(*command).stderr
        wait_until(Path("began-1").exists)
        assert "already running" in run(*command, code=2).stderr
        assert "2 not started, 1 running" in run("gputrain", "status").stdout
    finally:
        run("gputrain", "stop", "--wait", "sweep")
    assert [row["state"] for row in table()] == ["stopped", "not started", "not started"]
    assert "a=1  stopped" in Path("sweep/sweep.log").read_text()


def test_halving_goes_on_after_the_sweep_was_killed():
    Path("climb.py").write_text(CLIMBS)
    Path("hold").touch()
    command = [*SWEEP, "--set", CURVES, "--parallel", 2, *split("--metric score:max --halving 1 -- python climb.py")]
    with started(*command):
        wait_until(Path("held").exists)
    wait_until(lambda: all(status(folder)["state"] == "stopped" for folder in Path("sweep").glob("curve=*")))
    Path("hold").unlink()
    assert run(*command).stdout.count("dropped") == 3
    assert [(row["settings"]["curve"], row["state"], row.get("dropped_after")) for row in table()] == [
        ("3_6_7_8", "finished", None),
        ("4_5_5_5", "stopped", 2),
        ("2_9_9_9", "stopped", 1),
        ("1_9_9_9", "stopped", 1),
    ]
    assert [line["score"] for line in metrics("sweep/curve=3_6_7_8")] == [3, 6, 7, 8]
    assert "dropped by its sweep after 2 values of score" in run("gputrain", "status").stdout
    assert "started" not in run(*command).stderr


def test_a_preemptible_sweep_queues_each_of_its_runs():
    run(
        *SWEEP,
        "--gpus",
        1,
        "--preemptible",
        "--resumable",
        "--set",
        "a=1,2",
        "--",
        "sh",
        "-c",
        "tr '\\0' ' ' < /proc/$(cut -d' ' -f4 /proc/$PPID/stat)/cmdline > launcher-{a}",
        env=gpus({}),
    )
    assert all("--preemptible --wait --gpus=1" in Path(f"launcher-{a}").read_text() for a in (1, 2))


def test_halving_is_refused_where_it_cannot_work():
    halving = [*SWEEP, "--set", "a=1,2", "--halving", 1]
    assert "needs --metric" in run(*halving, "--", "true", code=2).stderr
    assert (
        "another copy" in run(*halving, *split("--metric loss --submit --snapshot --resumable -- true"), code=2).stderr
    )
    assert "cannot resume" in run(*halving, "--metric", "loss", "--", "true", code=2).stderr
    assert not Path("sweep").exists()


RUN = """
import sys, time, torch, gputrain
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), float(sys.argv[2]), momentum=0.9)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
x = torch.randn(64, 4)
run = gputrain.Run(model, optimizer, scheduler)
for epoch in run.epochs(20):
    for batch in run.batches(torch.utils.data.DataLoader(x, 16, shuffle=True)):
        optimizer.zero_grad()
        (model(batch) - batch.sum(1, True)).square().mean().backward()
        optimizer.step()
        time.sleep(0.04)
    scheduler.step()
    run.log(val_loss=(model(x) - x.sum(1, True)).square().mean())
(run.directory / "model.safetensors").write_text(str([p.tolist() for p in model.parameters()]))
"""


@pytest.mark.parametrize(
    "program",
    [[*TRAIN, "--epochs", 6], pytest.param(["python", "train.py"], marks=pytest.mark.long)],
    ids=["C++", "Run"],
)
def test_the_survivor_of_a_halving_ends_as_if_it_had_never_paused(program):
    Path("train.py").write_text(RUN)
    one_thread = ["--cpus-per-task", 1]
    run(*SWEEP, *one_thread, *split("--set lr=0.000001,0.002 --metric val_loss --halving 1 --"), *program)
    winner, loser = table()
    assert (winner["settings"], winner["state"], loser["state"]) == ({"lr": "0.002"}, "finished", "stopped")
    assert loser["step"] < winner["step"] and status(winner["run_dir"])["attempt"] == 2
    run("gputrain", "run", "--gpus", 0, *one_thread, "--run-dir", "whole", "--", *program, "--lr", 0.002)
    assert Path("whole/model.safetensors").read_bytes() == Path(winner["run_dir"], "model.safetensors").read_bytes()


@pytest.mark.long
def test_the_survivor_of_a_halving_of_fine_tunings_does_so_too():
    tiny_tokenizer(write_random_model("model"))
    write_token_file("tokens", random_records([5 + n * 7 % 50 for n in range(100)]))
    program = split("gputrain-finetune --model model --data tokens --seq-len 64 --batch-size 5 --epochs 16")
    program += ["--precision", "fp32"]
    run(*SWEEP, *split("--cpus-per-task 1 --set lr=0.0001,0.001 --metric val_loss --halving 1 --"), *program)
    (winner,) = (row for row in table() if row["state"] == "finished")
    assert status(winner["run_dir"])["attempt"] == 2
    whole = split("gputrain run --gpus 0 --cpus-per-task 1 --run-dir whole --")
    run(*whole, *program, "--lr", winner["settings"]["lr"])
    assert Path("whole/model.safetensors").read_bytes() == Path(winner["run_dir"], "model.safetensors").read_bytes()


@pytest.mark.parametrize("version", [0, 1])
def test_a_stored_sweep_opens_and_resumes(version):
    shutil.copytree(ROOT / f"tests/fixtures/sweep-{version}", "sweep")
    assert [(row["settings"], row["state"], row["loss"]) for row in table()] == [
        ({"drop_rate": "1", "lr": "0.1"}, "finished", 0.1),
        ({"drop_rate": "1", "lr": "0.2"}, "failed", 0.2),
    ]
    assert table()[0].get("metric") == ("loss:min" if version else None)
    Path("train.sh").write_text('echo "$@" >> ran')
    run(*SWEEP, "--set", "lr=0.1,0.2", "--set", "drop_rate=1", "--", "sh", "train.sh")
    assert Path("ran").read_text() == "--lr 0.2 --drop_rate 1\n"
    Path("sweep/drop_rate=1_lr=0.1/sweep.json").write_text('{"format_version": 2}')
    assert "a later gputrain" in run("gputrain", "sweep", "--table", "sweep", code=2).stderr


@pytest.mark.slurm
def test_a_sweep_on_slurm_is_compared_from_its_folder(cluster):
    Path("score.py").write_text(SCORE)
    submit = "gputrain sweep --submit --run-dir sweep --metric val/f1:min --set x=2,1 --wait -- $PYTHON score.py"
    cluster.shell(submit)
    assert names(table()) == ["x=1", "x=2"] and table()[0]["best"] == 0.5


@pytest.mark.slurm
def test_halving_on_slurm_takes_over_the_jobs_of_a_sweep_that_was_killed(cluster):
    Path("climb.py").write_text(CLIMBS)
    Path("hold").touch()
    options = f"--submit --run-dir sweep --set {CURVES} --metric score:max --halving 1"
    notice = cluster.shell(
        f"gputrain sweep {options} -- $PYTHON climb.py >log 2>&1 & "
        "until [ -e held ] || ! kill -0 $!; do sleep 0.1; done; kill -9 $!; cat log"
    ).stdout
    assert "queued 2 runs" in notice
    Path("hold").rename("hurry")  # the winner's job may now have no reason to pause
    assert "queued 2 runs" not in cluster.shell(f"gputrain sweep {options} -- $PYTHON climb.py").stderr
    assert [(row["state"], row.get("dropped_after"), row["best"]) for row in table()] == [
        ("finished", None, 8),
        ("stopped", 2, 5),
        ("stopped", 1, 2),
        ("stopped", 1, 1),
    ]
