"""Each page of the manual, typed in as it stands. A test changes only what it names."""

import contextlib
import re
import shutil
from datetime import date, timedelta
from pathlib import Path
from shlex import split

import pytest
from harness import BUILD, ROOT, TOOLS, gpus, need, run, status, wait_until
from image_sets import class_folders, write_cifar
from lab import Lab
from language_data import tiny_tokenizer, write_json_lines
from language_models import write_random_model
from manual import PAGES, Page, Shell, commands_of
from safetensors.numpy import load_file
from shared_server import DAY_SCRIPT, NIGHT_SCRIPT, Server

from slurm import LMOD, STUDENT, as_user

pytestmark = pytest.mark.slow
# gputrain-train cannot use a stand-in for a GPU.
ON_CPUS = {r"--gpus(-per-node)? (2|all)(?=.*gputrain-train)": "--ranks 2"}
FEW_EPOCHS = {r"--epochs \d+": "--epochs 2"}
# The tests do not reach CIFAR's publisher, and a folder of that name comes before the cache.
SMALL_CIFAR = {"fetch cifar10": "fetch", "--image-size 224": "--image-size 32"}
# Saving and mirroring a ResNet would be most of the work of a short run.
SMALL_MODEL = {r"--model resnet\d+": "--model cnn"}
# A few files are enough for the pages' filters, and others take seconds to import PyTorch.
ONLY_COLLECT = {"dev test": "dev test --collect-only --quiet --numprocesses 0 tests/e2e/test_{gpu,resume,chaos}.py"}
SCRIPT = "import os; print('rank', os.environ['RANK'], 'has', os.environ['CUDA_VISIBLE_DEVICES'])"
BASH = ["bash", "--norc"]


def name_of_test(path):
    return "test_" + path.stem.lower().replace("-", "_")


def test_every_page_with_commands_is_followed():
    # The benchmark is no test, and runs for most of an hour.
    assert [path.name for path in PAGES if commands_of(path) and name_of_test(path) not in globals()] == [
        "performance.md"
    ]


@pytest.fixture
def page(request):
    page = Page(next(path for path in PAGES if name_of_test(path) == request.node.name))
    count = len(page.left)
    yield page
    assert len(page.left) in (0, count), "the test began the page, and did not reach its end"


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def dependencies(monkeypatch):
    """Lets `./dev` find the build under test, whatever the home directory."""
    need(BUILD == ROOT / "build/cpu" and TOOLS.exists(), "the CPU build, under ./dev test")
    monkeypatch.setenv("GPUTRAIN_ENV_DIR", str(TOOLS.parents[2]))
    return TOOLS.parents[2]


@pytest.fixture
def downloads(fetched, monkeypatch):
    """Puts CIFAR in the current folder, and a mirror of ResNet-50's publisher. Gives the variables for that."""
    weights = fetched("resnet50")
    monkeypatch.delenv("GPUTRAIN_CACHE")

    def provide():
        write_cifar("cifar10", 10, "binary")
        Path("publisher/resnet50").mkdir(parents=True)
        shutil.copyfile(weights, "publisher/resnet50/model.safetensors")
        return {"GPUTRAIN_MIRROR": Path("publisher").resolve().as_uri()}

    return provide


@pytest.fixture
def lab(own_cluster, stack):
    return Lab(own_cluster(NODES=2), stack)


def stand_in_gpus(count):
    return {**gpus(*[{}] * count), "LD_LIBRARY_PATH": shutil.copytree(BUILD / "nvml-stand-in", Path("nvml").resolve())}


def write_dev(folder):
    """Stands for a checkout, which would take minutes to build again."""
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "dev").write_text(f'#!/bin/sh\nexec {ROOT}/dev --variant cpu "$@"\n')
    Path(folder, "dev").chmod(0o755)


def test_readme(page, dependencies, downloads, lab, stack):
    page.change({**ON_CPUS, **SMALL_CIFAR, "cuda12": "cpu", "dev demo": "dev demo --max-steps 5"})
    page.change(ONLY_COLLECT)
    write_dev(".")
    laptop = stack.enter_context(Shell(*BASH))
    assert re.search(r"val_accuracy(?s:.*)tests collected", page.follow(laptop, before="install"))
    # As root, since `./dev install` writes in the checkout.
    shell = lab.root_shell("head", {"HOME": Path.cwd(), **downloads()})
    shell.enter(f"source {LMOD}")
    job = re.search(r"Submitted batch job (\d+)", page.follow(shell))[1]
    assert lab.cluster.wait_for_end(job, next(Path("runs").glob("*resnet50*")))["state"] == "finished"


def test_tutorial(page, stack):
    folder = Path.home() / "tutorial"
    long_run = folder / "runs/long"
    # A detached run would outlive a test that fails.
    stack.callback(run, "gputrain", "stop", "--wait", long_run, code=None)
    shell = stack.enter_context(Shell(*BASH))
    assert "finished at step 141" in page.follow(shell, before="gputrain status")
    wait_until(lambda: status(long_run).get("checkpoint_step"))
    assert re.search(r"short +finished(?s:.*)long +running", page.follow(shell, before="logs -f"))
    shell.type(page.take("logs -f") + "\n")
    shell.expect("val_accuracy")
    shell.interrupt()
    assert status(long_run)["state"] == "running"
    assert re.search(r"long +stopped", page.follow(shell, before="--detach"))
    saved = status(long_run)["checkpoint_step"]
    page.follow(shell, before="gputrain logs")
    wait_until(lambda: status(long_run).get("checkpoint_step", 0) > saved)
    assert re.search(rf"resuming at step {saved} of(?s:.*)in 2 attempts", page.follow(shell))
    assert status(long_run)["state"] == "stopped"
    assert "val_loss" in (folder / "report.html").read_text()


def test_language_data(page, stack):
    cache = {"GPUTRAIN_CACHE": BUILD / "fetched"}
    result = run(*split(page.left[0]), env=cache, code=None)
    need(result.returncode == 0, f"the model hub: {result.stderr}")
    folder = re.search(r"commit \w{12} +(\S+)", page.follow(stack.enter_context(Shell(*BASH, env=cache))))[1]
    assert Path(folder, "model.safetensors").is_file()


def test_fine_tuning(page, stack):
    # test_language_data fetches the real model, and test_finetune_real.py trains it.
    page.take("gputrain fetch hf:")
    page.change({r"hf:\S+": "model", "--gpus 2": "--ranks 2"})
    tiny_tokenizer(write_random_model("model"))
    chats = [{"prompt": f"What follows {number}?", "completion": str(number + 1)} for number in range(40)]
    write_json_lines("chats.jsonl", chats)
    output = page.follow(stack.enter_context(Shell(*BASH)))
    before, after = map(float, re.findall(r"val_loss (\S+)  val_perplexity", output))
    assert after < before and "on each GPU" in output and Path("runs/full/model/config.json").exists()


def test_cluster(page, downloads, lab):
    page.change({**ON_CPUS, **SMALL_CIFAR, **FEW_EPOCHS})
    Path("train.py").write_text(SCRIPT)
    shell = lab.login(downloads())
    shell.enter("module unload gputrain")
    assert re.search(r"first +(queued|running)(?s:.*)val_accuracy", page.follow(shell, before="gputrain shell"))
    assert status("runs/first")["state"] == "finished"
    assert sorted(re.findall(r"rank (\d) has 0,1", page.follow(shell))) == ["0", "1"]


def test_shared_server(page, stack):
    page.change({"(?=-- jupyter)": "--idle-after 2s ", "jupyter lab": "sleep 600"})
    server = Server(stack, *[{}] * 4)
    student, postdoc = server.log_in({"student": {"train.py": DAY_SCRIPT}, "postdoc": {"finetune.py": NIGHT_SCRIPT}})

    def holders():
        return sorted(card["run"]["user"] for card in server.cards() if card["run"])

    def states():
        return [status(run).get("state") for run in Path("student/runs/lr").glob("lr=*")]

    assert page.follow(student, before="notebook").count("free") == 4
    wait_until(lambda: sum(status(run).get("step", 0) > 1 for run in Path("student/runs/lr").glob("lr=*")) == 4)
    page.follow(postdoc, before="gputrain gpus")
    wait_until(lambda: holders() == ["postdoc"] * 3 + ["student"])
    gpus(*[{"utilization": 0 if card["run"]["name"] == "notebook" else 97} for card in server.cards()])
    wait_until(lambda: any(card["run"]["idle"] for card in server.cards()))
    shown = page.follow(student, before="runs/notebook")
    assert re.search(r"postdoc .* IDLE +notebook", shown) and re.search(r"postdoc .* (2h59m|3h00m) +- +big", shown)
    assert len(re.findall(r"\n\d +student +1 .* preemptible +lr/lr=", shown)) == shown.count("waiting for GPUs") == 3
    assert "has been idle" in page.follow(postdoc, before="--table")
    wait_until(lambda: holders() == ["postdoc"] * 2 + ["student"] * 2)
    Path("night").touch()
    wait_until(lambda: states() == ["finished"] * 6 and not holders())
    assert re.search(r"RUN .*\nlr=0.01 +finished(?s:.*)train.py --lr 0.01", page.follow(student, before="clean"))
    assert sum("gave its GPUs" in file.read_text() for file in Path("student/runs/lr").glob("*/attempts.json")) == 3
    page.follow(student, before="--nnodes")
    wait_until(lambda: status("student/runs/closer").get("state") == "finished")
    assert len(list(Path("student/runs/lr/lr=0.01/checkpoints").iterdir())) == 1
    page.take("--nnodes")  # the next test has two machines


def test_several_machines_without_slurm(lab):
    Path("my-trainer").write_text("#!/bin/sh\necho rank $RANK of $WORLD_SIZE meets at $MASTER_ADDR\n")
    Path("my-trainer").chmod(0o755)
    env = stand_in_gpus(4)
    line, shell, other = commands_of(ROOT / "docs/shared-server.md")[-1], lab.server("n1", env), lab.server("n2", env)
    other.type(line.replace("--node-rank 0", "--node-rank 1") + "\n")
    ranks = re.findall(r"rank (\d) of 8 meets at gpu-a", shell.enter(line) + other.output())
    assert sorted(ranks) == list("01234567")


def test_sweeps(page, stack):
    stack.callback(run, "gputrain", "stop", "--wait", "runs/search", code=None)
    shell = stack.enter_context(Shell(*BASH))
    assert re.search(r"(lr=\S+ +finished.*\s+){4}(?s:.*)LOWEST val_loss", page.follow(shell, before="--random"))
    assert len(Path("lr.csv").read_text().splitlines()) == 5
    page.follow(shell, before="gputrain status")
    wait_until(lambda: "paused" in Path("runs/search/sweep.log").read_text())
    assert re.search(r"sweep \S+/lr: 4 finished(?s:.*)starts no more runs", page.follow(shell))


def test_rented_machine(page, dependencies, lab):
    later = date.today() + timedelta(2)
    page.change({**ON_CPUS, **FEW_EPOCHS, **SMALL_MODEL, r"\d{4}-\d\d-\d\d": later, "poweroff": "'touch off'"})
    page.change({"--data photos": "--data photos --image-size 32"})
    write_dev("gputrain")
    class_folders("photos", ["cat", "dog"], count=10)
    lab.serve_ssh("n1", "head", env={"GPUTRAIN_ENV_DIR": dependencies})
    shell = lab.root_shell("n2")
    assert "0 problems" in page.follow(shell, before="rsync lab:")
    machine = lab.cluster.folder / "disk/n1"
    wait_until((machine / "off").exists, timeout=300)
    assert status(machine / "runs/a")["state"] == "finished"
    shell.enter("exit")
    page.follow(shell)
    assert Path("best.safetensors").read_bytes() == (machine / "runs/a/best.safetensors").read_bytes()


def test_python(page, lab):
    need((TOOLS / "jupyter").exists(), "Jupyter")
    lab.serve_ssh("n1", "head")
    Path.cwd().chmod(0o755)
    tools = {"PATH": f"$PATH:{TOOLS}"}

    def open_notebooks(shell):
        shell.type(page.take("jupyter lab") + "\n")
        token = shell.expect(r"8888/lab\?token=(\w+)\s")[1]
        lab.open_tunnel(page.take("ssh -L"))
        assert lab.browse(f"8888/api/kernels?token={token}") == "[]"
        return token

    server = lab.server("n1", {**stand_in_gpus(1), **tools, "TMPDIR": Path.cwd()})
    search = ["grep", "-rlse", open_notebooks(server), "."]
    assert "run.log" in run(*search).stdout and not run(*as_user(STUDENT + 1), *search, code=None).stdout
    server.type("\x03")
    server.expect("Shut down this Jupyter server")
    server.type("y\n")
    server.expect(r"\[code \d+\]")

    shell = lab.login(tools)
    page.follow(shell, before="jupyter")
    page.change({"NODE:": re.search(r"\b(n\d)\s", shell.enter("hostname"))[1] + ":"})
    open_notebooks(shell)


def test_monitoring(page, lab):
    need((TOOLS / "tensorboard").exists(), "TensorBoard")
    page.change({"you@": "student@"})
    lab.serve_ssh("head")
    shell = lab.login({"PATH": f"$PATH:{TOOLS}"})
    shell.enter("gputrain submit --run-dir runs/resnet -- test-probe")
    shell.type(page.take("--watch") + "\n")
    shell.expect(r"resnet +(queued|running|finished)")
    shell.interrupt()
    assert "evaluated at 20" in page.follow(shell, before="tensorboard")
    assert "val_loss" in Path("report.html").read_text()
    shell.type(page.take("tensorboard") + "\n")
    shell.expect("localhost:6006")
    lab.open_tunnel(page.take("ssh -L"))
    wait_until(lambda: "val_loss" in lab.browse("6006/data/plugin/scalars/tags"), pause=0.3)


def test_planning(page, lab):
    page.change({**ON_CPUS, **SMALL_MODEL, "--epochs 90": "--epochs 12 --batch-size 4"})
    write_cifar("cifar10", 10, "binary")
    lab.serve_ssh("head")
    assert re.search(r"ok +mirror(?s:.*)0 problems(?s:.*)total time", page.follow(lab.server("n1")))


def test_checkpoints(page):
    page.change({"RUN": "run"})
    run(*split("gputrain run --run-dir run -- test-probe steps=1300 samples=6000"))
    with Shell(*BASH) as shell:
        assert page.follow(shell).count("intact") == 3
    expected = load_file("run/checkpoints/step-00001200/model.safetensors")
    assert all((tensor == expected[name]).all() for name, tensor in load_file("weights.safetensors").items())


def test_data(page, downloads):
    page.change(
        {**SMALL_CIFAR, "/scratch": Path("scratch").resolve(), "--data photos-shards": r"\g<0> --image-size 32"}
    )
    class_folders("photos", ["cat", "dog"], count=10)
    with Shell(*BASH, env={**downloads(), "USER": "kim"}) as shell:
        assert page.follow(shell).count("val_accuracy") >= 2
    assert Path("scratch/kim/gputrain-cache/resnet50/model.safetensors").exists()


def test_administration(page, dependencies):
    need(LMOD.exists(), "Lmod")
    page.change({"/apps/gputrain/dependencies": dependencies, "/apps/": f"{Path.cwd()}/", "cuda12": "cpu"})
    write_dev(".")
    with Shell(*BASH, env={"GPUTRAIN_ENV_DIR": None}) as shell:
        shell.enter(f"source {LMOD}")
        page.follow(shell, before="cmake")
        assert "/gputrain/0.2.0/bin/gputrain" in shell.enter("module load gputrain && command -v gputrain")
    # These take minutes, so `tests/builds.sh cmake` runs them.
    page.take("cmake --preset release")
    page.take("cmake --build")


def test_gpus(page, dependencies):
    # The bundle needs PyTorch's wheel, so `tests/builds.sh bundle` follows those lines.
    page.left = [line for line in page.left if "bundle" not in line and "gpu-check" not in line]
    page.change({"^gputrain run(.*)--graph": r"./dev simulate gputrain run\1--graph --max-steps 4 --no-eval"})
    write_dev(".")
    with Shell(*BASH) as shell:
        output = page.follow(shell)
    assert output.count("steps are replayed from a graph") == 2 and output.count("simulated accelerator") >= 6


def test_architecture(page, dependencies):
    page.change(ONLY_COLLECT)
    write_dev(".")
    with Shell(*BASH) as shell:
        assert len(re.findall(r"[1-9]\d*/\d+ tests collected", page.follow(shell))) == 3
