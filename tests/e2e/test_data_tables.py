"""Labels in CSV, TSV and text files."""

from pathlib import Path

import numpy as np
import pytest
from harness import run
from image_sets import files, opened, refused, save, understood
from PIL import Image

ALL = ("--hold-out", 0)
PETS = {"cat": (1, 0), "dog": (2, 0)}


def test_each_image_gets_the_label_of_its_row_also_in_shards():
    labels = [10, 2, 2, 0, 10, 0]
    for index, label in enumerate(labels):
        save(Image.new("L", (2, 2), label), f"d/train_images/{index}.png")
    files("d/test_images/{0,1}.png")
    files("d/train.csv", text="image,label\n" + "".join(f"{i}.png,{labels[i]}.0\n" for i in reversed(range(6))))
    files("d/sample_submission.csv", "d/test.csv", text="image,label\n0.png,0\n1.png,0\n")
    data = opened("d", size=2, hold_out=0)
    assert data.facts["classes"] == ["0", "2", "10"] and "validation" not in data.facts
    assert np.rint(data.train[:, 0, 0, 0] * 255).tolist() == [[0, 2, 10][label] for label in data.train_labels]
    run("gputrain", "pack", "d", "shards")
    assert opened("shards", size=2, hold_out=0).facts["train"] == data.facts["train"]


@pytest.mark.parametrize(
    "text",
    [
        "\ufefffile,label\r\n01.jpg,cat\r\n02.jpg,dog\r\n03.jpg,dog\r\n",
        "sep=;\nLabels of 2024;;\n\nFile Name;Weight;Class\n01.jpg;1,5;cat\n;;\n02.jpg;2,5; dog\n03.jpg;3;dog\u00a0\n",
        "label\tpath\rcat\tC:\\kim\\images\\01.JPG\rdog\t./images/02.jpg\rdog\t/kaggle/input/x/03.jpg",
        '"id","note","breed"\n"1","a ""b"",\nc","cat"\n2,, "dog"\n3.0,,dog\n',
        "01.jpg,cat\n02.jpg,dog\n03.jpg,dog\n",
        "images/01.jpg  cat\nimages/02.jpg dog\nimages/03.jpg dog\n",
        ",image_id,class_id,class_name\n1,03,1,dog\n2,01,0,cat\n3,02,1,dog\n",
        "filename, cat, dog\n01.jpg, 1, 0\n02.jpg, 0, 1\n03.jpg, 0.0, 1.0\n",
        "file,label\n01.jpg,cat\n02.jpg,\uff44\uff4f\uff47\n03.jpg,dog\n",
        "Bild,Tier\n01.jpg,cat\nBild,Tier\n02.jpg,dog\n03.jpg,dog\n03.jpg,dog\n",
    ],
)
def test_tables_as_people_save_them(text):
    files("d/images/{01,02,03}.jpg")
    files("d/labels.csv", text=text)
    data = understood("d", *ALL)
    assert (data.counts, data.warnings) == (PETS, [])
    assert (
        understood("d/labels.csv", *ALL).counts
        == understood("d/images", "--labels", "d/labels.csv", *ALL).counts
        == PETS
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("file,sex,site\n1.jpg,m,a\n2.jpg,f,a\n3.jpg,f,b\n", "any of the columns sex and site"),
        (
            "file,label\n1.jpg,cat\n2.jpg,dog\n1.jpg,dog\n",
            "'cat' in labels.csv, line 2, and 'dog' in labels.csv, line 4",
        ),
        ("file,label\n1.jpg,cat\n2.jpg,dog\n3.jpg,cat dog\n", "line 4: the label 'cat dog' looks like several"),
        ("file,label\n1.jpg,0.5\n2.jpg,1.25\n", "measurement"),
        ("file,cat,dog\n1.jpg,1,0\n2.jpg,1,1\n3.jpg,0,1\n", "line 3 has a 1 in 2 of"),
        ("file,label\n1.jpg,cat, small\n2.jpg,dog\n", "line 2 has 3 cells"),
        ('file,label\n1.jpg,"cat\n2.jpg,dog\n', "no closing quote"),
        ("file,label\n1.jpg,cat\n2.jpg,cat\n", "have 1 class"),
        ("file,label\n1.jpg,cat\n2.jpg,dog\n".encode("utf-16"), "is not UTF-8"),
        ("file,label\n1.jpg,cat\n2.jpg,bär\n".encode("cp1252"), "line 3 is not UTF-8"),
        ("file,label\na.jpg,cat\nb.jpg,dog\n", "labels may be in labels.csv"),
    ],
)
def test_a_table_that_is_not_clear_is_refused(text, words):
    files("d/images/{1,2,3}.jpg")
    files("d/labels.csv", text=text)
    assert words in refused("d")


def test_columns_are_chosen_by_heading_or_number():
    files("d/{1,2,3}.jpg")
    files("d/t.csv", text="left,right,sex,site\n1.jpg,2.jpg,m,a\n2.jpg,3.jpg,f,a\n3.jpg,1.jpg,f,b\n")
    assert "--file-column" in refused("d")
    assert understood("d", "--file-column", 2, "--label-column", "Site", *ALL).counts == {"a": (2, 0), "b": (1, 0)}
    assert "left, right, sex and site" in refused("d", "--file-column", 1, "--label-column", "age")


def test_a_slip_among_the_labels_gets_a_warning():
    files("d/{1,2,3,4}.jpg")
    for labels, words in (
        ("a_b|c|A b.|c", "'A b.' and 'a_b' differ only"),
        ("0E+00|1.00E+01|2|ca. 2", "a class for ca. 2"),
    ):
        files("d/t.csv", text="file,label\n" + "".join(f"{i + 1}.jpg,{x}\n" for i, x in enumerate(labels.split("|"))))
        assert words in understood("d", *ALL).said


def test_rows_and_images_that_are_left_out_are_named():
    files("d/images/{1,2,3,4}.jpg")
    files("d/labels.csv", text="file,label\n9.jpg,fox\n1.jpg,cat\n2.jpg,dog\n3.jpg,NaN\n")
    data = understood("d", *ALL)
    assert data.classes == ["cat", "dog"]
    assert "'9.jpg' in line 2" in data.warnings[0] and "such as line 5" in data.warnings[1]
    assert data.passed_over == ["2 images without a label, such as images/3.jpg"]


@pytest.mark.parametrize(
    ("images", "tables"),
    [
        ("img/{1,2,3,4}.jpg", {"all.csv": "id,dx,split\n1,a,train\n2,b,train\n3,b,val\n4,a,test\n"}),
        ("img/{1,2,3}.jpg", {"all.csv": "id,label,is_valid\n1,a,False\n2,b,False\n3,b,True\n"}),
        ("img/{1,2,3}.jpg", {"train.txt": "1.jpg a\n2.jpg b\n", "val.txt": "3.jpg b\n"}),
        ("{train,val}/{1,2}.jpg", {"train.csv": "id,label\n1,a\n2,b\n", "val.csv": "id,label\n1,b\n"}),
        (
            "{train,valid}/{1,2}.jpg",
            {"train/_classes.csv": "f,c\n1.jpg,a\n2.jpg,b\n", "valid/_classes.csv": "f,c\n1.jpg,b\n"},
        ),
        ("{train,val}/{1,2}.jpg", {"labels.csv": "path,label\ntrain/1.jpg,a\ntrain/2.jpg,b\nval/1.jpg,b\n"}),
    ],
)
def test_splits_come_from_a_column_a_table_or_a_folder(images, tables):
    files(f"d/{images}")
    for name, text in tables.items():
        files(f"d/{name}", text=text)
    data = understood("d")
    assert (data.counts, data.warnings) == ({"a": (1, 0), "b": (1, 1)}, [])


def test_a_table_beside_class_folders_must_agree_with_them():
    files("d/{p1/a,p1/b,p2/c,p2/d,p3/e,p3/f}.jpg")
    files(
        "d/sizes.csv",
        text="file,width,height\n" + "".join(f"{x}.jpg,{i % 2},{i + 9}\n" for i, x in enumerate("abcdef")),
    )
    files("d/index.csv", text="file,label\na.jpg,0\nb.jpg,0\nc.jpg,1\nd.jpg,1\ne.jpg,2\nf.jpg,2\n")
    assert understood("d").classes == ["p1", "p2", "p3"]
    files("d/index.csv", text="file,label\na.jpg,ill\nb.jpg,ill\nc.jpg,ill\nd.jpg,ill\ne.jpg,well\nf.jpg,well\n")
    assert "for 1, give --layout CLASS; for 2, give --labels d/index.csv" in refused("d")
    assert understood("d", "--layout", "CLASS").classes == ["p1", "p2", "p3"]
    assert understood("d", "--labels", "d/index.csv", *ALL).counts == {"ill": (4, 0), "well": (2, 0)}


def test_tiny_imagenet():
    files("d/train/{n01,n02,n03}/images/{0,1}.JPEG", "d/{val,test}/images/{0,1,2}.JPEG")
    files("d/train/{n01,n02,n03}/boxes.txt", text="0.JPEG\t0\t0\t9\t9\n1.JPEG\t1\t2\t9\t8\n")
    files(
        "d/val/val_annotations.txt", text="0.JPEG\tn03\t0\t0\t9\t9\n1.JPEG\tn01\t1\t0\t9\t8\n2.JPEG\tn03\t0\t2\t7\t9\n"
    )
    files("d/wnids.txt", text="n02\nn01\nn03\n")
    data = understood("d")
    assert (data.counts, data.warnings) == ({"n01": (2, 1), "n02": (2, 0), "n03": (2, 2)}, [])
    assert "3 images in test/" in data.passed_over
    assert understood("d/train", "--val-data", "d/val").counts == data.counts


VAL = [f"ILSVRC2012_val_0000000{number}" for number in (1, 2, 3)]


@pytest.mark.parametrize(
    "tables",
    [
        {
            "LOC_val_solution.csv": "ImageId,PredictionString\n{2},n03 1 2 3 4 \n{0},n03 1 1 5 5 n03 2 2 4 4\n"
            "{1},n01 0 0 9 9\n"
        },
        {"val.txt": "{0}.JPEG 2\n{1}.JPEG 0\n{2}.JPEG 2\n"},
        {"imagenet_2012_validation_synset_labels.txt": "n03\nn01\nn03\n"},
        {"ILSVRC2012_validation_ground_truth.txt": "1\n2\n1\n", "map_clsloc.txt": "n03 1 fox\nn01 2 cat\nn02 3 dog\n"},
    ],
)
def test_the_flat_validation_folder_of_imagenet(tables):
    files("d/CLS-LOC/train/{n01,n02,n03}/a.JPEG", *(f"d/CLS-LOC/val/{name}.JPEG" for name in VAL))
    assert "no labels were found for them" in understood("d").said
    for name, text in tables.items():
        files(f"d/{name}", text=text.format(*VAL))
    data = opened("d", size=2)
    assert data.validation_labels.tolist() == [0, 2, 2]
    given = ["--val-data", "d/CLS-LOC/val", "--val-labels", f"d/{next(iter(tables))}"]
    assert understood("d/CLS-LOC/train", *given).validation == [1, 0, 2]
    assert understood("d", *given[2:]).validation == [1, 0, 2]


def test_numbers_are_not_guessed_to_be_in_the_order_of_the_folders():
    files("d/train/{n01,n02}/{a,b}.JPEG", *(f"d/val/{name}.JPEG" for name in VAL))
    truth = Path("d/ILSVRC2012_validation_ground_truth.txt")
    truth.write_text("1\n2\n1\n")
    data = understood("d")
    assert data.split == "hold-out" and "meta.mat" in data.said
    assert "map_clsloc.txt" in refused("d", "--val-labels", truth)


def test_a_given_list_of_wordnet_ids_may_have_any_name_but_no_empty_lines():
    files("d/train/{n01,n02}/{a,b}.JPEG", *(f"d/val/{name}.JPEG" for name in VAL))
    files("ids.txt", text="n02\r\nn01\r\nn02\r\n\r\n")
    assert understood("d", "--val-labels", "ids.txt").validation == [1, 2]
    files("ids.txt", text="\nn02\nn01\nn02\n")
    assert "has empty lines" in refused("d", "--val-labels", "ids.txt")
