"""Which folders are splits and classes, and what is said about them."""

import re
import shlex
import shutil
import unicodedata
from pathlib import Path

import pytest
from harness import BUILD, ROOT, run
from image_sets import class_folders, files, opened, picture, refused, save, understood
from PIL import Image

PETS = "{cat,dog,fox}/{0,1}.jpg"
BOTH = dict.fromkeys(["cat", "dog", "fox"], (2, 2))
TRAINING_ONLY = dict.fromkeys(["cat", "dog", "fox"], (2, 0))
ALL = ("--hold-out", 0)


@pytest.mark.parametrize(
    "splits",
    [
        "training_set,test_set",
        "seg_train/seg_train,seg_test/seg_test",
        "train/train,test",
        "TrainSet,ValSet",
        "pets/Training Data,pets/Validation Data",
        "train2017,val2017",
        "cars_train,cars_test",
        "train,dev",
        "train/images,valid/images",
    ],
)
def test_splits_under_other_names(splits):
    files(f"d/{{{splits}}}/{PETS}")
    data = understood("d")
    assert (data.counts, data.split, data.warnings) == (BOTH, "own", [])


@pytest.mark.parametrize(
    "classes",
    [
        "bullet_train,test_tube",
        "bus,train",
        "invalid,valid",
        "mask,no_mask",
        "cat_images,dog_images",
        "#,@",
        "freight_train,passenger_train",
    ],
)
def test_classes_that_only_sound_like_something_else(classes):
    files(f"d/{{{classes}}}/{{0,1}}.jpg")
    assert understood("d", *ALL).counts == dict.fromkeys(classes.split(","), (2, 0))


@pytest.mark.parametrize(
    ("patterns", "first", "second"),
    [
        ([f"{{images,segmentations}}/{PETS}"], ["images", "segmentations"], TRAINING_ONLY),
        ([f"x/{{color,grayscale}}/{PETS}"], ["color", "grayscale"], TRAINING_ONLY),
        (["{cat,dog,fox}/{train,test}/{0,1}.jpg"], list(BOTH), BOTH),
        (["{cat,dog,fox}/{images,masks}/{0,1}.png"], list(BOTH), TRAINING_ONLY),
        ([f"images/{PETS}", "masks/0.png"], ["images", "masks"], TRAINING_ONLY),
        ([f"train/{PETS}", "{bus,car}/0.jpg"], ["bus", "car", "train"], TRAINING_ONLY),
        ([f"{{train,val}}/{{day,night}}/{PETS}"], ["day", "night"], BOTH),
        ([PETS, f"pets/{PETS}"], [*BOTH, "pets"], TRAINING_ONLY),
    ],
)
def test_two_readings_are_refused_and_the_options_in_the_message_give_each(patterns, first, second):
    files(*(f"d/{pattern}" for pattern in patterns))
    message = refused("d")
    assert "two ways" in message
    one, two = (shlex.split(text) for text in re.findall(r"for \d, give (--\w+ [^ ;\n]+)", message))
    assert understood("d", *one, *ALL).classes == first
    assert (understood(two[1], *ALL) if two[0] == "--data" else understood("d", *two, *ALL)).counts == second


def test_folders_of_folders_keep_their_classes_with_a_warning():
    files("d/{animal/cat,animal/dog,plant/oak,plant/rose}/0.jpg")
    data = understood("d")
    assert data.classes == ["animal", "plant"] and "--layout ANY/CLASS" in data.warnings[0]
    assert not understood("d", "--layout", "CLASS").warnings


def test_classes_inside_a_folder_for_each_patient():
    files("d/{8863,8864,9022}/{0,1}/{a,b}.png")
    assert "--layout ANY/CLASS" in refused("d")
    assert understood("d", "--layout", "ANY/CLASS", *ALL).counts == {"0": (6, 0), "1": (6, 0)}
    assert "write CLASS once" in refused("d", "--layout", "ANY")
    assert "such as 8863/0/a.png" in refused("d", "--layout", "images/CLASS")


@pytest.mark.parametrize(
    ("images", "others", "words"),
    [
        ("{train_images,test_images}/{0,1}.jpg", [], "splits, whose images have no class folders"),
        ("{cars_train,cars_test}/{0,1}.jpg", ["cars_annos.mat"], "labels may be in cars_annos.mat"),
        ("{cat,dog,test}/{0,1}.jpg", [], "test is a split and no class"),
        ("{images,masks}/{0,1}.png", [], "only store the images"),
        ("{scans,masks}/{0,1}.png", [], "only store the images"),
        ("{HAM_images_part_1,HAM_images_part_2}/{0,1}.jpg", ["meta.xlsx"], "meta.xlsx"),
        ("train/{cat,dog}.{0,1}.jpg", [], "file names such as cat.0.jpg and dog.0.jpg"),
        ("images/{0,1}.jpg", ["annotations/instances.json"], "annotations/instances.json"),
        (f"{{train_a,train_b,test}}/{PETS}", [], "several training folders"),
    ],
)
def test_labels_are_never_invented(images, others, words):
    files(f"d/{images}")
    files(*(f"d/{name}" for name in others), text="{}")
    assert words in refused("d")


def test_litter_is_no_data_and_images_need_no_extension():
    files("d/cat/{0,1}.jpg", "d/dog/{0,1}", "d/fox/{a.happy,b.jpg?raw=1}")
    files("d/{@eaDir,#recycle,$RECYCLE.BIN,.snapshot}/cat/0.jpg", "d/cat/@eaDir/0.jpg/SYNOPHOTO_THUMB_M.jpg")
    files("d/cat/{Thumbs.db,0.jpg~,0.jpg.bak,2.jpg.part,0.jpg:Zone.Identifier,~$0.jpg,0.NEF}")
    files("d/cat/LICENSE", text="words")
    data = understood("d", *ALL)
    assert (data.counts, data.warnings) == (TRAINING_ONLY, [])
    assert data.passed_over == ["files that are no images: cat/LICENSE and cat/0.NEF", "11 hidden or system files"]
    run("gputrain", "pack", "d", "shards")
    Path("shards/shards.index").unlink()
    assert understood("shards", *ALL).counts == TRAINING_ONLY


def test_a_class_or_labels_in_a_form_that_is_not_read_are_named():
    files(f"d/{PETS}")
    files("d/owl/{0,1}.dcm", "d/labels.xlsx", text="x")
    data = understood("d")
    assert "no class for owl/" in data.warnings[0] and "labels.xlsx is not read" in data.warnings[1]
    assert "0.dcm" in refused("d/owl")
    files("d/cat/9.heic", text=b"\0\0\0\x18ftypheic")
    assert "9.heic is HEIC" in refused("d")
    assert understood("d", "--skip-corrupt").classes == list(BOTH)


def test_names_that_look_the_same_are_the_same():
    composed, apart = (unicodedata.normalize(form, "café") for form in ("NFC", "NFD"))
    files(f"d/train/{{{composed},{apart},ice cream}}/0.jpg", f"d/val/{{{apart}\u200b,ice\u00a0cream }}/0.jpg")
    assert understood("d").counts == {apart: (2, 1), "ice cream": (1, 1)}
    files("d/train/Ice cream/0.jpg")
    assert "differ only in their capitals" in understood("d").said


def test_val_data_is_matched_by_name_and_never_trained_on():
    class_folders("d", ["cat", "dog", "fox"])
    class_folders("d/later", ["dog", "fox"], count=1)
    data = opened("d", val_data="d/later", size=4)
    assert (data.train_labels.tolist(), data.validation_labels.tolist()) == ([0, 0, 1, 1, 2, 2], [1, 2])
    shutil.move("d/later", "v")
    shutil.rmtree("v/dog")
    assert understood("d", "--val-data", "v").counts == {**TRAINING_ONLY, "fox": (2, 1)}
    files("v/owl/0.jpg")
    assert "'owl' in v has no training images" in refused("d", "--val-data", "v")
    assert "the training data itself" in refused("d", "--val-data", "d/")


def test_val_data_none_holds_out_in_place_of_the_own_split():
    files(f"d/{{train,test_set}}/{PETS}")
    data = understood("d", "--val-data", "none")
    assert (data.split, sum(data.training), sum(data.validation)) == ("hold-out", 5, 1)


@pytest.mark.parametrize(
    ("pattern", "layouts", "train", "validation"),
    [
        ("{b,A,ab,a-b,10,9}/{0,1,x/2}.png", [""], "16 images, 269e1df334c52438", "2 images, e0d73e45c3800108"),
        ("w/{Train,valid,test}/{cat,dog}/{0,1}.png", [""], "4 images, 2fb124ecf41bfc76", "4 images, 2fb124ecf41bfc76"),
        ("{train/cat,train/dog,test}/{0,1,2}.png", [""], "5 images, 94fa64a4488550e1", "1 images, 79b77ec6bc7a2a92"),
        ("{cat,dog}/{2019,2020}/{0,1}.png", ["CLASS"], "7 images, 247d4c1cd2aca681", "1 images, 864c3805e3908f22"),
        ("{train,test_set}/{cat,dog}/{0,1,2}.png", [], "5 images, 94fa64a4488550e1", "1 images, 79b77ec6bc7a2a92"),
        ("{cat,cat ,dog}/{0.png,1.png,2,@eaDir/3.png}", [], "8 images, 9b5816582a299966", "1 images, 6c38a07a005d81c9"),
    ],
)
def test_the_fingerprints_of_released_runs_stay(pattern, layouts, train, validation):
    """gputrain 0.1.0 gave these values."""
    files(f"d/{pattern}", text=(ROOT / "tests/fixtures/formats/table/images/1.png").read_bytes())
    for layout in ["0.1.0", *layouts]:
        facts = opened("d", size=2, layout=layout).facts
        assert facts["train"]["fingerprint"].startswith(train)
        assert facts["validation"]["fingerprint"].startswith(validation)


@pytest.mark.parametrize("folders", [("2019", "2020"), ("a", "@eaDir")], ids=["now refused", "now other images"])
def test_a_run_of_the_first_release_resumes_with_the_images_that_it_had(folders):
    for name in ("cat", "dog"):
        class_folders(f"d/{name}", folders, count=3)
    line = ["gputrain-train", "--model", "mlp", "--data", "d", "--image-size", 4, "--batch-size", 2, "--max-steps"]
    run(*line, 4, "--layout", "0.1.0", "--run-dir", "whole")
    run(*line, 2, "--layout", "0.1.0", "--run-dir", "run")
    for more in (["--check"], []):
        assert "keeps the images and classes" in run(*line, 4, "--run-dir", "run", *more).stderr
    assert Path("run/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()


def test_runs_and_check_say_what_was_understood_and_refuse_alike():
    files(f"d/{{training_set,test_set}}/{PETS}", "d/single_prediction/0.jpg")
    line = ["gputrain-train", "--model", "mlp", "--data", "d", "--image-size", 4, "--batch-size", 2, "--max-steps", 1]
    expected = """gputrain: data: image folder, 6 training and 6 validation images
  layout: SPLIT/CLASS
  training: training_set/
  validation: test_set/
  3 classes (training+validation): cat (2+2), dog (2+2), fox (2+2)
  passed over: 1 image in single_prediction/
"""
    assert run(*line, "--check").stderr == expected
    assert expected in run(*line, "--run-dir", "run").stderr
    assert re.search(r"^fox +2 +2$", run("gputrain", "data", "d").stdout, re.M)
    assert "fits --layout" in run(*line, "--check", "--layout", "x/CLASS", code=2).stderr


def test_verify_names_every_corrupt_image():
    files(f"d/{{train,val}}/{PETS}")
    assert "12 of 12 images decoded" in run("gputrain", "data", "--verify", "d").stdout
    files("d/{train/cat,val/fox}/1.jpg", text="<html>")
    output = run("gputrain", "data", "d", "--verify", code=1).stdout
    assert "d/train/cat/1.jpg" in output and "d/val/fox/1.jpg" in output and "10 of 12 images decoded" in output


def test_the_launcher_alone_says_that_it_reads_no_images():
    Path("bin").mkdir()
    shutil.copy(BUILD / "bin/gputrain", "bin")
    assert "only the launcher is installed" in run("bin/gputrain", "data", "d", code=2).stderr


def test_masks_beside_their_images_are_named():
    files("d/{benign,malignant}/{a (1),b,c_mask,b_masked,b_segment}.png")
    assert not understood("d").warnings
    files("d/benign/{a (1)_mask,a (1)_mask_1}.png", "d/malignant/b-GT.tif")
    assert "3 files that may be masks, such as benign/a (1)_mask.png beside a (1).png" in understood("d").said
    files("table.csv", text="file,label\nbenign/b.png,benign\nmalignant/b.png,malignant\n")
    assert not understood("d", "--labels", "table.csv", *ALL).warnings


def test_validation_images_that_are_copies_of_training_images_are_named():
    class_folders("d/train", ["cat", "dog"])
    for name in ("cat", "dog"):
        save(picture(10, 12), f"d/val/{name}/0.png")
    assert not understood("d").warnings
    shutil.copy("d/train/dog/1.png", "d/val/dog")
    expected = "include 1 of the 3 validation images that were checked, such as 1.png"
    assert expected in understood("d").said
    assert expected in understood("d/train", "--val-data", "d/val").said
    assert not understood("d", "--val-data", "none").warnings


@pytest.mark.parametrize(
    ("classes", "words"),
    [
        ("cat,dog,Unlabeled", "include 'Unlabeled'\n"),
        ("cat,cat - Copy,hard copy", "include 'cat - Copy'\n"),
        ("cat,dog,-,?", "include '-' and '?'\n"),
        ("-1,0,1,2", "include '-1'\n"),
        ("input,target", "pairs of images"),
    ],
)
def test_classes_that_are_probably_none_are_named(classes, words):
    files(f"d/{{{classes}}}/{{0,1}}.jpg")
    assert words in understood("d").said


@pytest.mark.parametrize("classes", ["+,-", "-1,0,1"])
def test_signs_are_classes(classes):
    files(f"d/{{{classes}}}/{{0,1}}.jpg")
    assert not understood("d", *ALL).warnings


def test_splits_under_unknown_names_have_a_remedy():
    files(f"d/{{entrenamiento,prueba}}/{PETS}")
    assert "one as --data and another as --val-data" in refused("d")
    assert understood("d/entrenamiento", "--val-data", "d/prueba").counts == BOTH


@pytest.mark.parametrize("ink", ["black", "white"])
def test_drawings_that_are_only_in_the_alpha_channel_are_named(ink):
    drawing = Image.new("RGB", (4, 4), ink)
    drawing.putalpha(picture(4, 4).convert("L"))
    for name in ("d/cat/0.png", "d/dog/0.png"):
        save(drawing, name)
    assert f"are all {ink}\nthe alpha channel" in understood("d").said
    assert f"are all {ink}" in understood("d", "--verify").said
