"""Our transforms against torchvision's on Pillow images. docs/data.md states these tolerances."""

import math
from pathlib import Path

import numpy as np
import pytest
from image_sets import noise, opened, picture, refusal, save
from PIL import Image
from torchvision import transforms
from torchvision.transforms import functional


class Random:
    """core::Random, so that a test can give torchvision the same crop."""

    def __init__(self, seed):
        self.state = seed

    def next(self):
        z = self.state = (self.state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    def below(self, bound):
        return self.next() % bound

    def uniform(self, low, high):
        return low + (high - low) * (self.next() >> 11) / 2**53


def crop_of(image, random, monkeypatch):
    """torchvision's own choice of a crop, from our random numbers."""
    import torch

    with monkeypatch.context() as patch:
        patch.setattr(
            torch.Tensor,
            "uniform_",
            lambda _, low, high: torch.tensor(random.uniform(float(low), float(high)), dtype=torch.float64),
        )
        patch.setattr(torch, "randint", lambda _, high, size: torch.tensor(random.below(high)))
        return transforms.RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3))


def flipped(image, random):
    return functional.hflip(image) if random.below(2) else image


def levels(ours, image):
    return np.abs(ours - functional.to_tensor(image).numpy()) * 255


def write(sizes, ending):
    for index, size in enumerate(sizes):
        for split in ("train", "val"):
            save(picture(*size, seed=index), f"set/{split}/{index:02}/image.{ending}", quality=90, compress_level=1)
    return [Image.open(path) for path in sorted(Path("set/train").glob("*/*"))]


SIZES = [(500, 375), (333, 500), (224, 224), (257, 256), (61, 45), (500, 37), (9, 400), (1, 1), (480, 361), (400, 400)]


@pytest.mark.parametrize("ending", ["png", "jpg"])
def test_resized_crop_and_its_centre_crop(ending, monkeypatch):
    images, data = write(SIZES, ending), opened("set")
    for index, image in enumerate(images):
        random = Random(index)
        cropped = functional.resized_crop(image, *crop_of(image, random, monkeypatch), [224, 224])
        assert levels(data.train[index], flipped(cropped, random)).max() <= 1.05
        assert levels(data.validation[index], functional.center_crop(functional.resize(image, 256), 224)).max() <= 1.05


def test_large_jpegs_are_decoded_smaller_within_the_stated_tolerance(monkeypatch):
    images = write([(1001, 750), (300, 281), (377, 500), (640, 480), (180, 163), (901, 1203)], "jpg")
    data = opened("set", size=56, augment="resized-crop")
    for index, image in enumerate(images):
        random = Random(index)
        cropped = functional.resized_crop(image, *crop_of(image, random, monkeypatch), [56, 56])
        centre = functional.center_crop(functional.resize(image, 64), 56)
        for error in (levels(data.train[index], flipped(cropped, random)), levels(data.validation[index], centre)):
            assert error.mean() <= 1.5
            assert error.max() <= 16


def test_resize_normalise_and_grey():
    images = write(SIZES[4:], "png")
    data = opened("set", size=40, augment="none", normalize="imagenet")
    grey = opened("set", size=40, augment="none", channels=1)
    deviation = [0.229, 0.224, 0.225]
    for index, image in enumerate(images):
        resized = functional.center_crop(functional.resize(image, 40), 40)
        theirs = functional.normalize(functional.to_tensor(resized), [0.485, 0.456, 0.406], deviation).numpy()
        assert (np.abs(data.train[index] - theirs).max(axis=(1, 2)) * deviation * 255).max() <= 1.05
        assert levels(grey.train[index], functional.to_grayscale(resized)).max() <= 1.55


@pytest.mark.parametrize(("shape", "size"), [((32, 32, 3), 32), ((28, 28), 28), ((32, 32, 3), 224)])
def test_padded_crop_and_flip(shape, size):
    pixels = noise(30, *shape)
    np.save("images.npy", pixels)
    np.save("labels.npy", np.arange(30))
    crops, flips = (opened(".", size=size, augment=augment, hold_out=0).train for augment in ("crop", "flip"))
    padding, tolerance = math.floor(size / 8 + 0.5), 0 if size == shape[0] else 1.05
    for index, array in enumerate(pixels):
        image, random = functional.resize(Image.fromarray(array), size), Random(index)
        top, left = random.below(2 * padding + 1), random.below(2 * padding + 1)
        cropped = functional.crop(functional.pad(image, padding), top, left, size, size)
        assert levels(crops[index], flipped(cropped, random)).max() <= tolerance
        assert levels(flips[index], flipped(image, Random(index))).max() <= tolerance


@pytest.mark.parametrize("setting", [{"augment": "mixup"}, {"size": 100000}, {"channels": 2}, {"hold_out": 1.5}])
def test_a_bad_setting_is_refused(setting):
    assert f"cannot be '{next(iter(setting.values()))}'" in refusal("generated", **setting)


def test_training_cannot_hold_out_everything():
    assert "--hold-out 1 leaves no training images" in refusal("generated", hold_out=1)
