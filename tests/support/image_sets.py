"""Makes small data sets, and opens them with the library through test-images."""

import io
import json
import pickle
import re
import struct
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from harness import run
from PIL import Image
from safetensors.numpy import load_file


def opened(path, env=None, **settings):
    """What test-images found, with each split's images (N, C, H, W) and labels."""
    result = run("test-images", path, "out.safetensors", *(f"{k}={v}" for k, v in settings.items()), env=env)
    return SimpleNamespace(facts=json.loads(result.stdout), log=result.stderr, **load_file("out.safetensors"))


def refusal(path, env=None, **settings):
    return run("test-images", path, "out", *(f"{k}={v}" for k, v in settings.items()), code=2, env=env).stderr


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def picture(width, height, seed=0):
    """Detail at every scale, weaker as it gets finer, as photographs have."""
    total = np.zeros((height, width, 3))
    for cell in (1, 2, 4, 8, 16, 32, 64):
        grid = (height // cell + 2, width // cell + 2)
        layer = noise(*grid, 1, seed=seed + cell) // 4 * 3 + noise(*grid, 3, seed=seed + 100 * cell) // 4
        total += (np.asarray(Image.fromarray(layer).resize((width, height), Image.BICUBIC)) - 127.0) * cell**0.4 / 8
    return Image.fromarray((total + 127).clip(0, 255).astype(np.uint8))


def save(image, path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def class_folders(root, classes, count=2, size=(12, 10)):
    for label, name in enumerate(classes):
        for index in range(count):
            save(Image.fromarray(noise(*size, 3, seed=100 * label + index)), Path(root) / name / f"{index}.png")


def idx_bytes(array):
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()


def python2_pickle(batch):
    """A CIFAR batch in the operations that Python 2 and its NumPy wrote, as the published files have."""

    def text(value):
        return b"U" + bytes([len(value)]) + value if len(value) < 256 else b"T" + struct.pack("<I", len(value)) + value

    def encode(value):
        if isinstance(value, bytes):
            return text(value)
        if isinstance(value, int):
            return b"K" + bytes([value])
        if isinstance(value, list):
            return b"](" + b"".join(map(encode, value)) + b"e"
        start = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01"
        dtype = b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
        return (
            start
            + struct.pack("<cHcH", b"M", len(value), b"M", 3072)
            + b"\x86"
            + dtype
            + b"\x89"
            + text(value.tobytes())
            + b"tb"
        )

    return b"\x80\x02}q\x01(" + b"".join(text(key) + encode(value) for key, value in batch.items()) + b"u."


def write_cifar(root, classes, version):
    """`version` is "binary", "python2" or a pickle protocol. Returns the images, labels and class names."""
    binary, ten = version == "binary", classes == 10
    folder = (
        Path(root)
        / {
            (True, True): "cifar-10-batches-bin",
            (True, False): "cifar-100-binary",
            (False, True): "cifar-10-batches-py",
            (False, False): "cifar-100-python",
        }[binary, ten]
    )
    folder.mkdir(parents=True)
    files = [f"data_batch_{i}" for i in range(1, 6)] + ["test_batch"] if ten else ["train", "test"]
    images, labels = noise(len(files), 3, 3072), noise(len(files), 3, seed=1) % classes
    names = [f"kind_{i}" for i in range(classes)]

    def dump(batch):
        return python2_pickle(batch) if version == "python2" else pickle.dumps(batch, version)

    for file, pixels, numbers in zip(files, images, labels):
        if binary:
            columns = [numbers[:, None], pixels] if ten else [numbers[:, None] // 5, numbers[:, None], pixels]
            (folder / f"{file}.bin").write_bytes(np.hstack(columns).tobytes())
        else:
            batch = {b"data": pixels, b"labels" if ten else b"fine_labels": numbers.tolist(), b"coarse_labels": [0] * 3}
            (folder / file).write_bytes(dump(batch))
    if binary:
        (folder / ("batches.meta.txt" if ten else "fine_label_names.txt")).write_text("\n".join(names) + "\n\n")
    else:
        meta = {b"label_names" if ten else b"fine_label_names": [name.encode() for name in names]}
        (folder / ("batches.meta" if ten else "meta")).write_bytes(dump(meta))
    return images.reshape(-1, 3, 32, 32), labels.reshape(-1), names


def understood(path, *options):
    """What `gputrain data` says, with `counts` as {class: (training images, validation images)}."""
    facts = json.loads(run("gputrain", "data", "--json", *options, path).stdout)
    counts = dict(zip(facts["classes"], zip(facts["training"], facts["validation"])))
    return SimpleNamespace(**facts, counts=counts, said="\n".join(facts["warnings"] + facts["passed_over"]))


def refused(path, *options):
    return run("gputrain", "data", *options, path, code=2).stderr


def files(*patterns, text=None):
    """Writes a tiny PNG, or `text`, under each name. "a/{b,c}/{0,1}.jpg" stands for four."""
    if text is None:
        content = io.BytesIO()
        Image.new("L", (2, 2), 99).save(content, "PNG")
    for pattern in patterns:
        for pieces in product(*(part.split(",") for part in re.split("[{}]", pattern))):
            path = Path("".join(pieces))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.getvalue() if text is None else text if isinstance(text, bytes) else text.encode())
