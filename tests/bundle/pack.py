"""Writes the archive of ./dev bundle, from a finished build against PyTorch's wheel."""

import argparse
import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LIMIT = 62 * 2**20
TORCH = "2.11.0+cu130"
# Llama, and those that transformers and PEFT import for any model.
PEER_MODELS = {"auto", "llama", "bloom", "encoder_decoder"}
SOURCES = [
    "pyproject.toml",
    "tests/e2e/*.py",  # the GPU tests borrow from the others
    "tests/support/*.py",
    "tests/bench/*.py",
]
# `torch` is a link that `check` makes. NVRTC and cuDNN open libraries of the wheel that only Python would preload.
SEARCH_PATH = "$ORIGIN/../lib:$ORIGIN/../torch/lib:$ORIGIN/../torch/../nvidia/cu13/lib"


def output(*command):
    return subprocess.run([str(word) for word in command], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def copy_binary(source, target):
    """Gives the names of the libraries that it needs."""
    target.parent.mkdir(exist_ok=True)
    output("x86_64-conda-linux-gnu-strip", "--strip-unneeded", "-o", target, source)
    # RPATH, unlike RUNPATH, comes before LD_LIBRARY_PATH, where the machine may have another LibTorch.
    output("patchelf", "--force-rpath", "--set-rpath", SEARCH_PATH, target)
    return output("patchelf", "--print-needed", target).split()


def copy_programs(options, folder):
    """With each library that comes from the build or its environment. The rest are the wheel's, or glibc's."""
    wanted = []
    for name in options.programs:
        wanted += copy_binary(options.build / "bin" / name, folder / "bin" / name)
    while wanted:
        name = wanted.pop()
        sources = [place / "lib" / name for place in (options.build, options.environment)]
        source = next((file for file in sources if file.exists()), None)
        if source and not (folder / "lib" / name).exists():
            wanted += copy_binary(source, folder / "lib" / name)


def copy_sources(folder):
    for file in (file for pattern in SOURCES for file in ROOT.glob(pattern)):
        target = folder / file.relative_to(ROOT)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, target)
    for name in ("check", "check.py"):
        shutil.copy(Path(__file__).with_name(name), folder)
    for name, source in {"python": "lib/python", "slurm": "slurm"}.items():
        shutil.copytree(ROOT / source, folder / "share/gputrain" / name, ignore=shutil.ignore_patterns("__pycache__"))


def drop_other_models(folder):
    """They are most of transformers, and would put the bundle over its limit."""
    for model in folder.iterdir():
        if model.is_dir() and model.name not in PEER_MODELS:
            shutil.rmtree(model)


def commit():
    answer = subprocess.run(["git", "-C", ROOT, "describe", "--always", "--dirty"], capture_output=True, text=True)
    return answer.stdout.strip() or None


def for_anyone(member):
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    member.mode = 0o755 if member.mode & 0o100 else 0o644
    return member


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="+")
    for name in ("build", "environment", "wheel", "carried", "peer", "archive"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    options = parser.parse_args()
    options.archive.unlink(missing_ok=True)
    if f"'{TORCH}'" not in (options.wheel / "torch/version.py").read_text():
        sys.exit(f"dev: {options.wheel} is not PyTorch {TORCH}\n  delete it, and let pip use its default index")

    with tempfile.TemporaryDirectory(dir=options.build) as scratch:
        folder, packed = Path(scratch, "gpu-check"), Path(scratch, "packed")
        unused = shutil.ignore_patterns("__pycache__", ".complete", "bin", "*.pyi", "*.a")
        shutil.copytree(options.carried, folder / "python", ignore=unused)
        shutil.copytree(options.peer, folder / "python", ignore=unused, dirs_exist_ok=True)
        drop_other_models(folder / "python/transformers/models")
        copy_programs(options, folder)
        copy_sources(folder)
        (folder / "bundle.json").write_text(json.dumps({"torch": TORCH, "commit": commit()}) + "\n")
        with tarfile.open(packed, "w:gz", compresslevel=6) as archive:
            archive.add(folder, folder.name, filter=for_anyone)
        size = f"{packed.stat().st_size / 2**20:.1f} MiB"
        if packed.stat().st_size >= LIMIT:
            sys.exit(f"dev: the bundle has {size}, and must stay under {LIMIT >> 20}\n  carry less in {__file__}")
        shutil.move(packed, options.archive)
    print(
        f"dev: wrote {options.archive}, {size}; unpack it on the GPU machine and run gpu-check/check", file=sys.stderr
    )


if __name__ == "__main__":
    main()
