"""IDX, CIFAR, .npy and the generated set."""

import gzip
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from harness import FASHION_MNIST, need, started
from image_sets import idx_bytes, noise, opened, refusal, refused, understood, write_cifar


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return tmp_path / f"gputrain-unpacked-{os.geteuid()}"


def unit(pixels):
    return pixels.astype(np.float32) / 255


def write_idx(folder, ending="", pack=bytes, seed=0):
    Path(folder).mkdir()
    images, labels = noise(20, 6, 5, seed=seed), noise(20) % 4
    for split, part in (("train", slice(15)), ("t10k", slice(15, 20))):
        Path(folder, f"{split}-images-idx3-ubyte{ending}").write_bytes(pack(idx_bytes(images[part])))
        Path(folder, f"{split}-labels-idx1-ubyte{ending}").write_bytes(pack(idx_bytes(labels[part])))
    return images, labels


def test_fashion_mnist_is_read_by_name():
    need(FASHION_MNIST.exists(), "Debian's dataset-fashion-mnist")
    data = opened("fashion-mnist", most=50)
    raw = gzip.decompress((FASHION_MNIST / "t10k-images-idx3-ubyte.gz").read_bytes())
    assert data.facts["description"] == "IDX files, 60000 training and 10000 validation images"
    assert (data.validation.ravel() == unit(np.frombuffer(raw, np.uint8, 50 * 784, 16))).all()
    assert data.train_labels[:5].tolist() == [9, 0, 0, 3, 0]


def test_plain_and_gzipped_idx_agree_and_other_pixels_have_another_fingerprint():
    images, labels = write_idx("plain")
    write_idx("packed", ".gz", lambda raw: gzip.compress(raw[:18]) + gzip.compress(raw[18:]))
    write_idx("other", seed=1)
    plain, packed = opened("plain"), opened("packed", channels=3)
    assert (plain.train[:, 0] == unit(images[:15])).all()
    assert (packed.validation == unit(images[15:, None])).all()
    assert plain.validation_labels.tolist() == labels[15:].tolist()
    assert packed.facts["train"]["strides"] == [90, 1, 15, 3]
    assert plain.facts["augment"] == "none"
    assert plain.facts["train"]["fingerprint"] == packed.facts["train"]["fingerprint"]
    assert plain.facts["train"]["fingerprint"] != opened("other").facts["train"]["fingerprint"]


@pytest.mark.parametrize(("ending", "pack"), [("", bytes), (".gz", gzip.compress)])
def test_a_truncated_or_missing_idx_file_is_named(ending, pack):
    write_idx("set", ending, pack)
    file = Path(f"set/train-images-idx3-ubyte{ending}")
    file.write_bytes(file.read_bytes()[:-20])
    assert f"{file} is truncated" in refusal("set")
    file.unlink()
    assert "set/train-images-idx3-ubyte is missing" in refusal("set")
    assert "nowhere does not exist" in refusal("nowhere")


def test_ranks_map_one_private_copy_of_gzipped_data(unpacked):
    write_idx("set", ".gz", gzip.compress)
    command = ("test-images", "set", "-", "seconds=0.1")
    with started(*command) as first, started(*command) as second:
        assert (first.wait(120), second.wait(120)) == (0, 0)
    copies = {file: file.stat().st_ino for file in unpacked.glob("*.v1")}
    assert len(copies) == 4
    assert unpacked.stat().st_mode & 0o777 == 0o700
    opened("set")
    assert {file: file.stat().st_ino for file in unpacked.glob("*.v1")} == copies


def test_old_unpacked_copies_make_room(unpacked):
    write_idx("set", ".gz", gzip.compress)
    unpacked.mkdir(0o700)
    for age, name in enumerate(["recent.v1", "old.v1"]):
        (unpacked / name).touch()
        os.truncate(unpacked / name, 1_500_000_000)
        os.utime(unpacked / name, (1000 - age, 1000 - age))
    opened("set")
    assert (unpacked / "recent.v1").exists()
    assert not (unpacked / "old.v1").exists()


def test_a_link_in_place_of_the_private_folder_is_not_followed(unpacked):
    write_idx("set", ".gz", gzip.compress)
    Path("elsewhere").mkdir(0o700)
    unpacked.symlink_to("elsewhere")
    assert "set TMPDIR" in refusal("set")
    assert not list(Path("elsewhere").iterdir())


@pytest.mark.parametrize(
    ("classes", "version"),
    [(10, "binary"), (100, "binary"), (10, "python2"), (100, "python2"), (10, 2), (10, 4), (100, 5)],
)
def test_cifar(classes, version):
    images, labels, names = write_cifar("root", classes, version)
    data = opened("root", augment="none")
    assert (np.concatenate([data.train, data.validation]) == unit(images)).all()
    assert [*data.train_labels, *data.validation_labels] == labels.tolist()
    assert data.facts["classes"] == names


@pytest.mark.filterwarnings("ignore")
def test_cifar_matches_torchvision_and_is_cropped_by_default(monkeypatch):
    from torchvision.datasets import cifar

    write_cifar("root", 10, "python2")
    monkeypatch.setattr(cifar, "check_integrity", lambda *_: True)
    theirs, ours = cifar.CIFAR10("root", train=False), opened("root/cifar-10-batches-py")
    assert (ours.validation == unit(theirs.data.transpose(0, 3, 1, 2))).all()
    assert (ours.validation_labels.tolist(), ours.facts["classes"]) == (theirs.targets, theirs.classes)
    assert ours.facts["augment"] == "crop"


def test_cifar_that_is_code_or_cut_or_ambiguous_is_refused():
    write_cifar("root", 10, "binary")
    write_cifar("root", 100, 4)
    assert "several data sets" in refusal("root")
    os.truncate("root/cifar-10-batches-bin/data_batch_2.bin", 5000)
    assert "data_batch_2.bin is not a whole file" in refusal("root/cifar-10-batches-bin")
    Path("root/cifar-100-python/train").write_bytes(b"\x80\x02cos\nmkdir\nU\x03ran\x85R.")
    assert "train is not a whole file" in refusal("root/cifar-100-python")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "stored",
    [
        lambda images: images,
        lambda images: images.transpose(0, 2, 3, 1).copy(),
        lambda images: np.asfortranarray(images),
        lambda images: unit(images),
        lambda images: unit(images).astype(np.float64).transpose(0, 2, 3, 1),
    ],
)
def test_npy_layouts_and_types(stored):
    images, labels = noise(8, 3, 6, 5), noise(8) % 3
    np.save("x_train.npy", stored(images[:6]))
    np.save("y_train.npy", labels[:6].astype(np.int32)[:, None])
    np.save("test_images.npy", stored(images[6:]))
    np.save("test_labels.npy", labels[6:].astype(np.int64))
    data = opened(".")
    assert (np.concatenate([data.train, data.validation]) == unit(images)).all()
    assert [*data.train_labels, *data.validation_labels] == labels.tolist()


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (noise(4, 5, 5), np.array([0, 1, 2]), "4 images, with 3 labels"),
        (noise(2, 5, 5), np.array([0, -1], np.int8), "has the label -1"),
        (noise(2, 25), np.array([0, 1]), "has the shape [2, 25]"),
        (noise(2, 5, 5), np.array([{}, {}]), "holds values of the type '|O'"),
    ],
)
def test_npy_that_does_not_fit_is_refused(images, labels, message):
    np.save("images.npy", images)
    np.save("labels.npy", labels)
    assert message in refusal(".")


@pytest.mark.parametrize(
    "arrays",
    [
        {"a.npz": "x_train y_train x_test y_test"},
        {"pathmnist_64.npz": "train_images train_labels val_images val_labels"},
        {"train.npz": "images labels", "test.npz": "images labels"},
        {
            "k-train-imgs.npz": "arr_0",
            "k-train-labels.npz": "arr_0",
            "k-test-imgs.npz": "arr_0",
            "k-test-labels.npz": "arr_0",
        },
        {"train_data.npy": "", "train_labels.npy": "", "testX.npy": "", "testY.npy": ""},
    ],
)
def test_npz_and_other_names_of_arrays(arrays):
    images, labels = noise(8, 6, 5), np.arange(8)[:, None] % 3
    parts = iter([images[:6], labels[:6], images[6:], labels[6:]])
    Path("set").mkdir()
    for index, (name, members) in enumerate(arrays.items()):
        if members:
            store = np.savez if index else np.savez_compressed
            store(f"set/{name}", **{member: next(parts) for member in members.split()})
        else:
            np.save(f"set/{name}", next(parts))
    data = opened("set" if len(arrays) > 1 else f"set/{name}")
    assert (np.concatenate([data.train, data.validation])[:, 0] == unit(images)).all()
    assert [*data.train_labels, *data.validation_labels] == labels.ravel().tolist()


def test_several_sets_in_a_folder_are_chosen_by_a_file():
    Path("e/EMNIST/raw").mkdir(parents=True)
    for name, labels in {"digits": [0, 1, 1], "letters": [1, 2, 2]}.items():
        np.savez(f"{name}.npz", x=noise(3, 2, 2), y=labels)
        for split in ("train", "test"):
            Path(f"e/EMNIST/raw/emnist-{name}-{split}-images-idx3-ubyte").write_bytes(idx_bytes(noise(3, 2, 2)))
            floats = b"\0\0\x0d\x01\0\0\0\x03" + np.array(labels, ">f4").tobytes()
            Path(f"e/EMNIST/raw/emnist-{name}-{split}-labels-idx1-ubyte").write_bytes(floats)
    assert "such as digits.npz:x and letters.npz:x" in refused(".")
    assert "such as emnist-digits-* and emnist-letters-*" in refused("e")
    data = understood("e/EMNIST/raw/emnist-letters-train-images-idx3-ubyte")
    assert (data.training, data.validation) == ([0, 1, 2], [0, 1, 2])
    assert "rows and columns swapped" in data.said and "no training image has the class 0" in data.said
    assert understood("letters.npz", "--val-data", "digits.npz").validation == [1, 2, 0]


def test_labels_of_any_numeric_type():
    labels = np.array([1, 0, 2, 2])
    for stored in [
        *(labels.astype(kind) for kind in ("f2", "f4", ">f8", ">i2", "u8")),
        np.eye(3)[labels],
        labels[None],
    ]:
        np.savez("set.npz", noise(4, 2, 2), stored)
        assert understood("set.npz", "--hold-out", 0).training == [1, 1, 2]
    np.savez("set.npz", noise(4, 2, 2), labels > 0)
    assert understood("set.npz", "--hold-out", 0).training == [1, 3]
    for stored, words in ((labels / 2, "the label 0.5"), (np.ones((4, 3)), "row 0 is not one 1 among zeros")):
        np.savez("set.npz", noise(4, 2, 2), stored)
        assert words in refused("set.npz")


def test_floats_that_cannot_be_pixels_get_a_warning():
    pixels, labels = noise(6, 8, 8).astype(np.float32), np.arange(6) % 2
    for validation, words in ((pixels, "validation images are floats from 0 to 255"), (pixels * np.nan, "NaN")):
        np.savez("set.npz", x_train=pixels / 255, y_train=labels, x_val=validation, y_val=labels)
        (warning,) = understood("set.npz").warnings
        assert words in warning
    np.savez("set.npz", x=pixels / 64 - 2, y=labels)
    assert not understood("set.npz").warnings


def test_the_hold_out_is_seeded_disjoint_and_even_over_classes():
    Path("set").mkdir()
    np.save("set/images.npy", np.arange(100, dtype=np.uint8).reshape(100, 1, 1))
    np.save("set/labels.npy", np.arange(100) % 5)
    shutil.copytree("set", "moved")
    first, moved, other = opened("set"), opened("moved"), opened("set", seed=1)
    assert sorted(np.rint(np.concatenate([first.train, first.validation]).ravel() * 255)) == list(range(100))
    assert np.bincount(first.validation_labels).tolist() == [2] * 5
    assert first.facts["validation"] == moved.facts["validation"] != other.facts["validation"]
    assert "validation" not in opened("set", hold_out=0).facts


def test_the_generated_set_can_be_learned():
    data = opened("generated")
    assert (data.facts["train"]["size"], data.facts["validation"]["size"]) == (6000, 1000)
    assert data.train.shape == (1000, 1, 28, 28)
    train, validation = data.train.reshape(1000, -1), data.validation.reshape(1000, -1)
    means = np.stack([train[data.train_labels == label].mean(0) for label in range(10)])
    nearest = np.linalg.norm(validation[:, None] - means, axis=2).argmin(1)
    assert (nearest == data.validation_labels).mean() > 0.8
