"""Weights that carry what is needed to use them: --evaluate, --predict and fine-tuning from a run."""

import csv
import json
import os
import shutil
from pathlib import Path
from shlex import split

import numpy as np
import pytest
from browser import evaluate as in_browser
from harness import ROOT, metrics, run, weights
from PIL import Image
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

COLOURS = {"ant": (200, 40, 40), "bee": (40, 200, 40), "cat": (40, 40, 200)}
TRAIN = "--model cnn --image-size 8 --normalize imagenet --seed 42 --hold-out 0.2 --batch-size 16 --max-steps 24"
KEY = "gputrain.classifier"


def fill(folder, kind, count, seed):
    Path(folder).mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng([seed, *kind.encode()]).normal(COLOURS[kind], 20, (count, 8, 8, 3))
    for index, image in enumerate(pixels.clip(0, 255).astype("u1")):
        Image.fromarray(image).save(f"{folder}/{kind}{index}.png")


def tool(line, *more, code=0):
    return run("gputrain-train", "--precision", "fp32", *split(line), *more, code=code, env={"OMP_NUM_THREADS": 1})


def score(line):
    result = tool(f"--evaluate --json {line}")
    return json.loads(result.stdout), result.stderr


def description(file):
    return json.loads(safe_open(file, "numpy").metadata()[KEY])


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("trained") / "all"


@pytest.fixture
def trained(cache, isolated):
    """`run` has learnt `photos`. `fresh` has 4 bees, 2 cats, and a bee among the cats."""
    if cache.exists():
        shutil.copytree(cache, ".", dirs_exist_ok=True)
        return
    for kind in COLOURS:
        fill(f"photos/{kind}", kind, 20, 0)
    for folder, kind, count, seed in (("bee", "bee", 4, 1), ("cat", "cat", 2, 2), ("cat", "bee", 1, 3)):
        fill(f"fresh/{folder}", kind, count, seed)
    tool(f"{TRAIN} --data photos --run-dir run")
    shutil.copytree(".", cache)


def test_every_weights_file_is_described_and_equal_runs_give_equal_bytes(trained):
    own = description("run/model.safetensors")
    expected = {"model": "cnn", "classes": list(COLOURS), "height": 8, "width": 8, "crop": 1, "normalize": "imagenet"}
    assert own | expected == own
    assert (own["split"]["seed"], own["split"]["share"]) == (42, 0.2)
    assert all(description(file) == own for file in ["run/best.safetensors", *Path("run").glob("c*/*/model.*")])
    shutil.move("photos", "moved")
    tool(f"{TRAIN} --data moved --run-dir again")
    for name in ("model.safetensors", "best.safetensors"):
        assert Path("run", name).read_bytes() == Path("again", name).read_bytes()


def test_predict_needs_only_the_weights_and_its_table_holds_only_text(trained):
    shutil.rmtree("photos")
    os.mkdir("new")
    for source, name in (("bee/bee0", "=1+1"), ("cat/cat0", 'a,"b"')):
        shutil.copy(f"fresh/{source}.png", f"new/{name}.png")
    tool("--weights run --predict new --csv out.csv")
    with Path("out.csv").open(newline="") as file:
        assert [row[:2] for row in csv.reader(file)] == [["file", "class"], ["'=1+1.png", "bee"], ['a,"b".png', "cat"]]
    shutil.copy("run/best.safetensors", "alone.safetensors")
    assert tool("--weights alone.safetensors --predict new --csv -").stdout == Path("out.csv").read_text()


def test_csv_replaces_only_earlier_predictions(trained):
    labels = "file,label\nbee0.png,bee\n"
    Path("labels.csv").write_text(labels)
    assert "holds no predictions" in tool("--weights run --predict fresh --csv labels.csv", code=2).stderr
    assert Path("labels.csv").read_text() == labels
    Path("out.csv").write_text("file,class,probability\nold.png,ant,1.0000\n")
    tool("--weights run --predict fresh --csv out.csv")
    assert len(Path("out.csv").read_text().splitlines()) == 8


@pytest.mark.parametrize("use", ["--predict fresh", "--evaluate --data fresh", "--data photos --run-dir more"])
def test_weights_with_nan_are_refused(trained, use):
    tensors = load_file("run/model.safetensors")
    tensors["fc2.bias"][1] = np.nan
    save_file(tensors, "nan.safetensors", safe_open("run/model.safetensors", "numpy").metadata())
    assert "NaN or infinite values in fc2.bias" in tool(f"--weights nan.safetensors {use}", code=2).stderr


def test_evaluate_holds_out_what_the_run_did_and_notices_changed_data(trained):
    result, _ = score("--weights run/model.safetensors --data photos --seed 1")
    assert result["val_samples"] == 12
    assert result["val_loss"] == pytest.approx(metrics("run")[-1]["val_loss"], rel=1e-3)
    os.remove("photos/cat/cat3.png")
    assert "probably the run's own data" in score("--weights run --data photos")[1]


def test_a_test_folder_is_scored_whole_by_name_on_any_ranks_and_drawn(trained):
    command = split("gputrain-train --weights run --evaluate --json --data fresh")
    output = run("gputrain", "run", "--ranks", 2, "--run-dir", "look", "--", *command)
    result = json.loads(output.stdout)
    assert "warning" not in output.stderr
    assert (result["val_samples"], result["val_accuracy"]) == (7, pytest.approx(6 / 7))
    assert result["confusion_matrix"] == [[0, 0, 0], [0, 4, 0], [0, 1, 2]]
    assert result["class_accuracy"] == [None, 1, pytest.approx(2 / 3)]
    assert "85.71% of 7 images" in run("gputrain", "report", "run").stdout
    drawn = "[...document.querySelectorAll('.heatmap-label')].map((cell) => cell.textContent).join('')"
    assert in_browser("report.html", drawn) == "000040012"
    text = tool("--weights run --evaluate --val-data fresh")
    assert text.stdout.startswith("val_accuracy 0.8571")
    assert ["cat", "3", "0.6667", "0", "1", "2"] in [line.split() for line in text.stderr.splitlines()]


def test_strangers_and_options_that_contradict_the_weights_are_refused(trained):
    os.rename("fresh/cat", "fresh/dog")
    for line, cause in {
        "--evaluate --data fresh": "not trained on: 'dog'",
        "--evaluate --data photos --normalize unit": "trained with --normalize imagenet",
        "--predict fresh --image-size 9": "images of 8x8",
        "--predict fresh --model mlp --check": "it is for cnn",
    }.items():
        assert cause in tool(f"--weights run {line}", code=2).stderr


def test_fine_tuning_keeps_the_head_only_for_the_same_classes(trained):
    line = "--weights run/model.safetensors --data photos --lr 0 --max-steps 1 --run-dir"
    assert "give --seed 42 --hold-out 0.2" in tool(line, "same").stderr
    assert description("same/model.safetensors")["normalize"] == "imagenet"
    os.rename("photos/ant", "photos/dog")
    assert "for other classes" in tool(line, "other").stderr
    for name, changed in (("same", set()), ("other", {"fc2.weight", "fc2.bias"})):
        assert {key for key, tensor in weights(name).items() if (tensor != weights("run")[key]).any()} == changed


def test_weights_of_the_first_release_work_as_before_and_use_their_run_s_split(trained):
    for file in ("run/model.safetensors", "alone.safetensors"):
        save_file(weights("run"), file, {"format": "pt"})
    expected = pytest.approx(metrics("run")[-1]["val_loss"], rel=1e-3)
    assert score("--weights run/model.safetensors --data photos")[0]["val_loss"] == expected
    result, log = score(f"{TRAIN} --weights alone.safetensors --data photos")
    assert result["val_loss"] == expected
    assert "does not name its classes" in log
    lines = tool(f"{TRAIN} --weights alone.safetensors --data photos --predict fresh/bee").stdout.splitlines()
    assert [line.split("\t")[1] for line in lines] == ["bee"] * 4


def test_a_key_chooses_among_several_models_in_a_file(trained):
    state = weights("run")
    both = {f"{key}.{name}": state[name] * factor for name in state for key, factor in (("student", 0), ("teacher", 1))}
    save_file(both, "two.safetensors")
    assert score(f"{TRAIN} --weights two.safetensors --weights-key teacher --data photos")[0]["val_accuracy"] == 1


def test_version_1_of_the_description_and_of_an_evaluation_open():
    """The fixture is a cnn that has learnt COLOURS at 4x4, and was then evaluated."""
    shutil.copytree(ROOT / "tests/fixtures/classifier-1", "run")
    fill("new", "cat", 1, 0)
    assert tool("--weights run --predict new").stdout.split("\t")[1] == "cat"
    assert "100.00% of 6 images" in run("gputrain", "report", "--no-html", "run").stdout
    later = json.dumps({**description("run/model.safetensors"), "format_version": 2})
    save_file(weights("run"), "later.safetensors", {KEY: later})
    assert "later gputrain" in tool("--weights later.safetensors --predict new", code=2).stderr
