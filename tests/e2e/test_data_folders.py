"""Folders of images as people have them, and tar shards."""

import io
import os
import shutil
import struct
import tarfile
import zlib
from pathlib import Path

import numpy as np
import pytest
from harness import ROOT, run
from image_sets import class_folders, noise, opened, picture, refusal, save, understood
from PIL import Image

PLAIN = {"size": 16, "augment": "none", "hold_out": 0}


def as_pil_reads(path):
    return np.asarray(Image.open(path).convert("RGB")).transpose(2, 0, 1) / 255


def test_classes_and_order_are_those_of_torchvision_despite_litter():
    from torchvision.datasets import ImageFolder

    class_folders("set", ["zebra", "Äffchen 猿", "ant", "ant-eater"], size=(16, 16))
    Path("set/ant/1.png").rename("set/ant/1.PNG")
    Path("set/zebra").rename("elsewhere")
    Path("set/zebra").symlink_to("../elsewhere")
    Path("set/ant/2.jpg").symlink_to("../zebra/0.png")
    save(picture(16, 16), "set/ant/more/3.JPEG")
    theirs = ImageFolder("set")
    for name in (".DS_Store", "ant/._0.png", "__MACOSX/ant/0.png", "ant/.ipynb_checkpoints/0.png", "ant/notes.txt"):
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", name).write_text("litter")
    Path("set/ant/circle").symlink_to("..")
    ours = opened("set", **PLAIN)
    assert (ours.facts["classes"], ours.train_labels.tolist()) == (theirs.classes, theirs.targets)
    assert np.allclose(ours.train, [as_pil_reads(path) for path, _ in theirs.samples], atol=1e-6)


@pytest.mark.filterwarnings("ignore:Palette images")
def test_every_kind_of_pixel_is_read_as_pillow_reads_it():
    image = picture(16, 16)
    with_alpha = Image.merge("RGBA", [*image.split(), Image.fromarray(noise(16, 16))])
    for mode in ("1", "L", "LA", "P", "RGBA"):
        save(with_alpha.convert(mode), f"set/{mode}.png")
    save(image.quantize(7), "set/few colours.png", transparency=2)
    save(image, "set/really a png.jpg", format="PNG")
    save(image.convert("L"), "set/grey.jpg")
    save(Image.frombytes("CMYK", (16, 16), with_alpha.tobytes()), "set/cmyk.jpg")
    save(image, "set/progressive.jpg", progressive=True)
    save(image, "set/444.jpg", subsampling=0)
    deep = noise(16, 16).astype(np.uint16) * 256 + noise(16, 16, seed=1)
    save(Image.fromarray(deep), "set/16 bits.png")
    data = opened("set", unlabelled=1, **PLAIN)
    assert len(data.images) == 12
    for name, ours in zip(data.facts["names"], data.images):
        # Pillow clips 16-bit grey to 255, which leaves a white image.
        expected = deep / 65535 if name == "16 bits.png" else as_pil_reads(f"set/{name}")
        assert np.abs(ours - expected).max() <= 1.01 / 255, name


@pytest.mark.filterwarnings("ignore:Palette images")
def test_bmp_webp_tiff_gif_and_pnm_are_read_by_content_as_pillow_reads_them():
    image = picture(16, 16)
    with_alpha = Image.merge("RGBA", [*image.split(), Image.fromarray(noise(16, 16))])
    modes = {
        "BMP": "1 L P RGB RGBA",
        "GIF": "L P",
        "WEBP": "RGB RGBA",
        "TIFF": "1 L LA P RGB RGBA CMYK",
        "PPM": "L RGB",
    }
    for kind, names in modes.items():
        for mode in names.split():
            save(with_alpha.convert(mode), f"set/{kind}-{mode}.jpg", format=kind)
    for compression in ("tiff_lzw", "tiff_adobe_deflate", "packbits", "jpeg"):
        save(image, f"set/{compression}.tif", compression=compression, strip_size=400)
    save(image, "set/lossless.webp", lossless=True)
    save(image, "set/frames.gif", save_all=True, append_images=[picture(16, 16, seed=1)])
    deep = {"16.tif": noise(16, 16).astype(">u2") * 257, "float.tif": noise(16, 16).astype("f4") / 255}
    for name, values in deep.items():
        save(Image.fromarray(values.astype("u2" if name == "16.tif" else "f4")), f"set/{name}")
    data = opened("set", unlabelled=1, **PLAIN)
    assert len(data.images) == 26
    for name, ours in zip(data.facts["names"], data.images):
        expected = noise(16, 16) / 255 if name in deep else as_pil_reads(f"set/{name}")
        assert np.abs(ours - expected).max() <= 1.01 / 255, name


@pytest.mark.parametrize(
    ("ending", "values", "words"),
    [
        ("png", noise(4, 4).astype("u2"), "16-bit training images come out black"),
        ("tif", noise(4, 4).astype("u2") * 16, "16-bit training images come out black"),
        ("tif", np.full((4, 4), 200, "f4"), "floats from 200 to 200"),
        ("png", noise(4, 4) % 2, "only the values 0 and 1"),
        ("png", noise(4, 4).astype("u2") * 257, None),
    ],
)
def test_pixels_that_cannot_be_right_get_a_warning(ending, values, words):
    for name in "ab":
        save(Image.fromarray(values), f"set/{name}/0.{ending}")
    for options in ([], ["--verify"]):
        warnings = understood("set", "--hold-out", 0, *options).warnings
        assert words in warnings[0] if words else not warnings


@pytest.mark.parametrize("split", ["val", "test", "Validation"])
def test_splits_with_a_class_absent_from_validation(split):
    class_folders("set/wrapper/train", ["a", "b", "c"])
    class_folders(f"set/wrapper/{split}", ["c"], size=(30, 7))
    data = opened("set")
    assert (data.train_labels.tolist(), data.validation_labels.tolist()) == ([0, 0, 1, 1, 2, 2], [2, 2])
    assert (data.train.shape[1:], data.facts["augment"]) == ((3, 224, 224), "resized-crop")


def test_a_class_may_be_named_train_and_loose_test_images_are_counted():
    class_folders("vehicles", ["bus", "train"], count=5)
    assert (
        opened("vehicles", size=8).facts["description"] == "image folder, 9 training and 1 held-out validation images"
    )
    class_folders("contest/train", ["a", "b"])
    class_folders("contest", ["test"], count=3)
    assert understood("contest").passed_over == ["3 images in test/"]


def test_folders_that_cannot_be_labelled_are_refused():
    class_folders("flat", ["train", "test"])
    assert "class folders" in refusal("flat")
    class_folders("set/train", ["cat", "dog"])
    class_folders("set/val", ["Cat"])
    assert "'Cat' in set has no training images" in refusal("set")
    Path("set/train/cat/odd.avif").write_bytes(b"\0\0\0\x1cftypavif")
    assert "odd.avif is AVIF" in refusal("set/train")
    Path("set/train/bird").symlink_to("gone")
    assert "bird is a link that leads nowhere" in refusal("set/train")
    Path("empty").mkdir()
    assert "found no images" in refusal("empty")


def encoded(kind):
    buffer = io.BytesIO()
    picture(64, 64).save(buffer, kind)
    return buffer.getvalue()


def huge_png():
    file = encoded("PNG")
    header = b"IHDR" + struct.pack(">II", 60000, 60000) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


def huge_jpeg():
    file = encoded("JPEG")
    at = file.index(b"\xff\xc0") + 5
    return file[:at] + struct.pack(">HH", 14000, 14000) + file[at + 4 :]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (lambda: encoded("JPEG")[:-30], "truncated"),
        (lambda: encoded("PNG")[:-300], "truncated"),
        (lambda: b"<html>", "none of JPEG, PNG"),
        (lambda: b"version https://git-lfs", "Git LFS pointer"),
        (lambda: encoded("BMP")[:-300], "it is BMP"),
        (lambda: encoded("GIF")[:-300], "it is GIF"),
        (lambda: encoded("WEBP")[:-300], "it is WebP"),
        (lambda: encoded("TIFF")[:-300], "it is TIFF"),
        (lambda: encoded("PPM")[:-300], "it is PNM"),
        (lambda: b"GIF89a\xff\xff\xff\x0f" + encoded("GIF")[10:], "absurd size 65535x4095"),
        (huge_png, "absurd size 60000x60000"),
        (huge_jpeg, "absurd size 14000x14000"),
    ],
)
def test_a_corrupt_image_is_named(content, reason):
    class_folders("set", ["a", "b"])
    Path("set/b/bad.jpg").write_bytes(content())
    message = refusal("set", **PLAIN)
    assert "set/b/bad.jpg" in message
    assert reason in message


def test_corrupt_images_are_skipped_on_request():
    for split in ("train", "val"):
        class_folders(f"set/{split}", ["a", "b"])
        Path(f"set/{split}/a/1.png").write_bytes(b"")
    data = opened("set", skip_corrupt=1, **PLAIN)
    assert data.log.count("a/1.png") == 2
    assert (data.train_labels.tolist(), data.validation_labels.tolist()) == ([0, 1, 1, 1], [0, 1, 1])
    assert (data.train[1] == data.train[2]).all()
    loose = opened("set/val", unlabelled=1, skip_corrupt=1, **PLAIN)
    assert [loose.facts["names"][index] for index in loose.images_labels] == ["a/0.png", "b/0.png", "b/1.png"]


def assert_same(first, second):
    for key in ("classes", "train", "validation"):
        assert first.facts[key] == second.facts[key]
    assert (first.train == second.train).all()
    assert (first.validation == second.validation).all()


def test_packed_shards_equal_their_folder_and_are_plain_tar_files():
    classes = ["tab\tand%0A\nline", "é" * 90]
    class_folders("set/train", classes, count=3, size=(300, 300))
    class_folders("set/val", classes)
    Path("set/train", classes[0], "0.png").rename(Path("set/train", classes[0], os.fsdecode(b"latin-\xe9.png")))
    assert "10 images into 2 shards" in run("gputrain", "pack", "--shard-mb", 1, "set", "shards").stdout
    folder = opened("set", size=16)
    assert_same(folder, opened("shards", size=16))
    assert "exists already" in run("gputrain", "pack", "set", "shards", code=2).stderr

    Path("again").mkdir()
    for shard in Path("shards").glob("*.tar"):
        run("tar", "-xf", shard, "-C", "again")
    run("diff", "-r", "set", "again")
    shutil.copytree("shards", "bare", ignore=shutil.ignore_patterns("*.index"))
    assert_same(folder, opened("bare", size=16))
    os.truncate("shards/shard-000001.tar", 1024)
    assert "shard-000001.tar is missing, or does not have" in refusal("shards")


def test_a_failed_pack_leaves_nothing():
    class_folders("set", ["a", "b"])
    Path("set/b/gone.png").symlink_to("nowhere")
    assert "gone.png" in run("gputrain", "pack", "set", "out/shards", code=2).stderr
    assert not list(Path("out").iterdir())


def test_shards_of_version_1_still_open():
    data = opened(ROOT / "tests/fixtures/shards-v1", size=2)
    assert (data.facts["classes"], data.validation_labels.tolist()) == (["black", "white"], [1])
    assert data.train.mean(axis=(1, 2, 3)).tolist() == [0, 1]


def test_tar_files_from_other_tools():
    class_folders("set/train", ["a", "b"])
    class_folders("set/val", ["b"])
    folder = opened("set", size=16)
    run("tar", "--format=posix", "-cf", "one.tar", "./set")
    assert_same(folder, opened("one.tar", size=16))
    for path in Path("set").glob("*/*"):
        Path("by-class", path.parent.name).mkdir(parents=True, exist_ok=True)
        run("tar", "-cf", f"by-class/{path.parent.name}/{path.name}.tar", "-C", path, ".")
    assert_same(folder, opened("by-class", size=16))
    run("gzip", "one.tar")
    assert "cannot be read in place" in refusal("one.tar.gz")


def test_webdataset_shards():
    Path("set").mkdir()
    for shard, labels in {"x-train-0.tar": [10, 2], "x-train-1.tar": [0], "x-val-0.tar": [2]}.items():
        with tarfile.open(f"set/{shard}", "w") as tar:
            for key, label in enumerate(labels):
                image = io.BytesIO()
                Image.new("L", (4, 4), label).save(image, "PNG")
                for ending, content in {"cls": str(label).encode(), "png": image.getvalue()}.items():
                    entry = tarfile.TarInfo(f"{key}.{ending}")
                    entry.size = len(content)
                    tar.addfile(entry, io.BytesIO(content))
    data = opened("set", size=4)
    assert (len(data.facts["classes"]), data.validation_labels.tolist()) == (11, [2])
    assert np.rint(data.train[:, 0, 0, 0] * 255).tolist() == data.train_labels.tolist() == [0, 10, 2]


def test_memory_does_not_grow_with_the_images():
    peaks = []
    for count in (4, 400):
        save(Image.fromarray(noise(300, 300, 3)), "image.png", compress_level=0)
        for index in range(count):
            Path(f"set{count}/{index % 2}").mkdir(parents=True, exist_ok=True)
            os.link("image.png", f"set{count}/{index % 2}/{index}.png")
        run("gputrain", "pack", f"set{count}", f"shards{count}")
        peaks.append(opened(f"shards{count}", size=4).facts["peak_kb"])
    assert peaks[1] - peaks[0] < 20_000  # the images take 108,000
