"""The code and the arguments that run are the ones that were meant."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from harness import TOOLS, need, read_json, run, status

PYTHON = shutil.which("python")
SAVES = """
import os, sys, gputrain
print("accepts", os.environ.get("GPUTRAIN_ACCEPT_CHANGES"))
folder = gputrain.latest_checkpoint()
with gputrain.checkpoint(int(folder.name[5:]) + 1 if folder else 1, keep=1) as folder:
    (folder / sys.argv[1]).write_text("{}")
sys.exit(75)
"""
MARK = "gputrain-run.json"


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def train(file, lr, *options, run_dir="run", python="python", code=75, env=None):
    write({"train.py": SAVES})
    command = ["gputrain", "run", "--run-dir", run_dir, *options, "--", python, "train.py", file, "--lr", lr]
    return run(*command, code=code, env=env)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_other_arguments_draw_a_warning_and_both_commands_are_kept():
    train("state", 0.1)
    assert "other arguments" not in train("state", 0.1, "--timeout", "1h", python=PYTHON).stderr
    assert re.search(r"warning: .*other arguments\n +before: .*--lr 0.1\n +now: .*--lr 0.5", train("state", 0.5).stderr)
    assert "other arguments" not in train("state", 0.5).stderr
    described = read_json("run/run.json")
    assert described["command"][-1] == "0.5"
    assert [(one["command"][-1], one["until_step"]) for one in described["earlier_commands"]] == [("0.1", 2)]
    assert re.search(r"--lr 0.1 +\(until step 2\)\n.*--lr 0.5", run("gputrain", "report", "--no-html", "run").stdout)
    assert len(list(Path("run/checkpoints").iterdir())) == 2


def test_a_marked_run_refuses_them_unless_they_are_accepted():
    assert "accepts None" in train(MARK, 0.1, env={"GPUTRAIN_ACCEPT_CHANGES": 1}).stdout
    before = contents("run")
    assert re.search(r"--lr 0.1\n.*--lr 0.5\n.*--accept-changes", train(MARK, 0.5, code=2).stderr)
    assert contents("run") == before
    accepted = train(MARK, 0.5, "--accept-changes")
    assert "accepts 1" in accepted.stdout and "other arguments" in accepted.stderr
    assert "accepts None" in train(MARK, 0.5).stdout and len(read_json("run/run.json")["earlier_commands"]) == 1


def test_a_restored_run_has_the_mirrors_command():
    train(MARK, 0.1, "--mirror", "far")
    assert "other arguments" not in train(MARK, 0.1, "--mirror", "far", run_dir="moved").stderr
    before = status("run")
    shutil.rmtree("run/checkpoints")
    for run_dir in ("run", "new"):
        assert "--accept-changes" in train(MARK, 0.5, "--mirror", "far", run_dir=run_dir, code=2).stderr
        assert read_json(f"{run_dir}/run.json")["command"][-1] == read_json("far/run.json")["command"][-1] == "0.1"
    assert status("run") == {**before, "updated": status("run")["updated"]}


def test_a_sweep_refuses_before_it_starts_any_run():
    write({"train.py": SAVES})
    sweep = ["gputrain", "sweep", "--run-dir", "sweep", "--set", "seed=1,2", "--", "python", "train.py", MARK, "--lr"]
    run(*sweep, 0.1, code=75)
    before = contents("sweep")
    assert "--accept-changes" in run(*sweep, 0.5, code=2).stderr and contents("sweep") == before


def test_the_trainer_is_left_to_compare_its_own_settings():
    for starter in ([], ["sh", "-c", 'exec "$@"', "sh"]):
        for steps in (2, 3):
            command = ["gputrain", "run", "--run-dir", f"run{len(starter)}", "--", *starter, "test-probe"]
            assert "other arguments" not in run(*command, f"steps={steps}").stderr


@pytest.mark.slurm
def test_submit_refuses_before_queueing_and_its_copies_are_no_change(cluster):
    write({"train.py": SAVES, "my.yaml": "a: 1"})

    def submit(options, lr, code=0):
        line = f"gputrain submit --run-dir run {options} -- $PYTHON train.py {MARK} --config my.yaml --lr {lr}"
        result = cluster.shell(line, code=code)
        if code == 0:
            assert cluster.wait_for_end(result.stdout.split()[-1], "run")["state"] == "stopped"
        return result.stderr

    submit("--snapshot", 0.1)
    before = contents("run")
    assert "--accept-changes" in submit("--snapshot", 0.5, code=2)
    assert contents("run") == before and not cluster.admin("squeue", "-h").stdout
    write({"my.yaml": "a: 2"})
    said = submit("", 0.1)
    assert "other arguments" not in said and re.search("changed since .*my.yaml", said)
    assert "other arguments" in submit("--accept-changes", 0.5)
    assert "accepts 1" in Path("run/logs/rank-0.log").read_text()
    assert [one["command"][-1] for one in read_json("run/run.json")["earlier_commands"]] == ["0.1"]


def project(version, root="."):
    """Each file says which version of it was run."""
    train = f"""
import os, pathlib, sys, hydra
from . import model
@hydra.main(version_base=None, config_path=os.environ.get("CONF", "conf"), config_name="main")
def main(config):
    words = pathlib.Path(__file__).with_name("words.txt").read_text()
    print("ran", "{version}", model.VERSION, config.size.name, words, os.getcwd(), getattr(sys, "site", None))
if __name__ == "__main__":
    main()
"""
    files = {
        "__init__.py": "",
        "train.py": train,
        "model.py": f"VERSION = '{version}'",
        "words.txt": "words",
        "conf/__init__.py": "",
        "conf/main.yaml": "defaults:\n  - size: small\n  - _self_\n",
        "conf/size/small.yaml": f"name: {version}",
    }
    write({f"{root}/pkg/{name}": text for name, text in files.items()})
    write({"start.py": f"from pkg.train import main\nassert '{version}' == 'old'\nmain()"})


@pytest.fixture
def hydra_python():
    need((TOOLS / "python").exists(), "Hydra")
    return TOOLS / "python"


@pytest.mark.parametrize("command", ["exec {} -m pkg.train", "{} start.py"])
def test_an_edited_import_or_hydra_file_draws_a_warning(hydra_python, command):
    project("old")
    write({"job.sh": command.format(hydra_python), "pkg/unused.py": ""})
    launch = ["gputrain", "run", "--run-dir", "run", "--", "sh", "job.sh"]
    assert "changed since" not in run(*launch).stderr + run(*launch).stderr
    write({"pkg/model.py": "VERSION = 'edited'", "pkg/conf/size/small.yaml": "name: new", "pkg/unused.py": "edited"})
    named = re.search("changed since .*: (.*)", run(*launch).stderr)[1].split(", ")
    assert named == [f"{Path.cwd()}/pkg/{name}" for name in ("conf/size/small.yaml", "model.py")]


@pytest.mark.slurm
def test_the_runs_of_a_sweep_share_one_record_of_their_imports(cluster):
    write({"train.py": "import argparse, model", "model.py": ""})
    cluster.shell("gputrain sweep --run-dir sweep --submit --hold --set seed=1,2 -- $PYTHON -m train")
    (record,) = Path("sweep").glob("code-*.json")
    assert "model.py" in record.read_text() and "model.py" not in Path("sweep/seed=1/run.json").read_text()
    write({"model.py": "edited = True"})
    job = status("sweep/seed=1")["job_id"].split("_")[0]
    cluster.shell(f"scontrol release {job}")
    cluster.wait_for_end(job)
    for seed in (1, 2):
        assert re.search("changed since .*model.py", Path(f"sweep/seed={seed}/logs/run.log").read_text())


EDITABLE = """
[project]
name = "pkg"
version = "1"
[tool.setuptools]
packages = ["pkg", "pkg.conf"]
package-dir = {%s}
"""
INSTALL = "{python} -m venv --system-site-packages --without-pip env && env/bin/python -m pip install -q --no-index"
INSTALL += " --no-build-isolation -e . &&"


@pytest.mark.slurm
@pytest.mark.parametrize(
    ("root", "before", "program", "files"),
    [
        pytest.param(".", "", "{python} -m pkg.train", {}, id="module"),
        pytest.param(".", "", "bash job.sh", {"job.sh": "{python} -u start.py"}, id="shell script"),
        pytest.param("src", "PYTHONPATH=$PWD/src", "{python} -m pkg.train", {}, id="PYTHONPATH"),
        pytest.param(".", "CONF=$PWD/pkg/conf", "{python} -m pkg.train", {}, id="absolute folder"),
        pytest.param(
            ".", "", "{python} -m torch.distributed.run -m pkg.train", {}, id="torchrun", marks=pytest.mark.long
        ),
        pytest.param(
            "src",
            INSTALL,
            "env/bin/python -m pkg.train",
            {"pyproject.toml": EDITABLE % '"" = "src"'},
            id="editable path",
            marks=pytest.mark.long,
        ),
        pytest.param(
            "lib",
            INSTALL,
            "env/bin/python -m pkg.train",
            {"pyproject.toml": EDITABLE % 'pkg = "lib/pkg"'},
            id="editable finder",
        ),
    ],
)
def test_a_snapshot_runs_the_code_and_hydra_files_as_they_were(cluster, hydra_python, root, before, program, files):
    project("old", root)
    write({name: text.replace("{python}", str(hydra_python)) for name, text in files.items()})
    write({"site/sitecustomize.py": "import sys; sys.site = 'chained'"})
    run("chown", "-R", 4242, ".")
    line = f"{before} PYTHONPATH=$PYTHONPATH:$PWD/site gputrain submit --json --hold --snapshot -- {program}"
    result = cluster.shell(line.format(python=shlex.quote(str(hydra_python))))
    job, run_dir = json.loads(result.stdout).values()
    project("edited", root)
    Path(root, "pkg/model.py").unlink()
    cluster.shell(f"scontrol release {job}")
    assert cluster.wait_for_end(job, run_dir)["state"] == "finished"
    log = Path(run_dir, "logs/run.log").read_text()
    assert f"ran old old old words {Path.cwd()} chained" in log and "warning" not in log + result.stderr


@pytest.mark.slurm
@pytest.mark.parametrize("line", ["PYTHONPATH=src python train.py", "python -I train.py"])
def test_a_script_that_escapes_its_snapshot_draws_a_warning(cluster, line):
    write({"job.sh": line})
    assert "in spite of --snapshot" in cluster.shell("gputrain submit --hold --snapshot -- sh job.sh").stderr
