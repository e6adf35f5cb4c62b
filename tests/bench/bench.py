"""./dev bench: gputrain against PyTorch on the same work. It prints the tables of docs/performance.md."""

import argparse
import json
import math
import os
import re
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "support"))

import cards  # noqa: E402
import estimates  # noqa: E402
import gpu_queue  # noqa: E402
import gpu_training  # noqa: E402
import language  # noqa: E402
import long_runs  # noqa: E402
import overheads  # noqa: E402
import run_cost  # noqa: E402
import scale  # noqa: E402
import training  # noqa: E402
from gpu_measuring import PEER, GpuSides  # noqa: E402
from harness import BUILD, FASHION_MNIST, run  # noqa: E402
from measuring import Sides, problems, reported  # noqa: E402

PARTS = {
    "speed": training.speed,
    "memory": training.memory,
    "savings": training.savings,
    "overheads": overheads.overheads,
    "loader": overheads.loader,
    "run": run_cost.run_cost,
    "scale": scale.scale,
    "long-runs": long_runs.long_runs,
    "estimates": estimates.estimates,
    "queue": gpu_queue.gpu_queue,
}
# These make their own model and data.
LANGUAGE_PARTS = {"language": language.language, "sharding": language.sharding}
# On GPUs these parts have a method of their own, which makes its data and gives memory beside speed.
GPU_PARTS = {"speed": gpu_training.speed, "memory": gpu_training.speed, "savings": gpu_training.savings}
CPU_PARTS = {"scale", "sharding"}


def make_parser():
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    models = [work.model for work in training.WORKS]
    parts = ", ".join([*PARTS, *LANGUAGE_PARTS])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {parts} (default: all)")
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument(
        "--precision", choices=["bf16", "fp16", "fp32"], help="(default: bf16 where the hardware has it)"
    )
    parser.add_argument("--data", type=Path, default=FASHION_MNIST, help="Fashion-MNIST's four .gz files")
    parser.add_argument("--gpus", type=int, help="how many free GPUs (default: up to two, where there are GPUs)")
    on_gpus = parser.add_argument_group("speed, memory and savings on GPUs")
    on_gpus.add_argument("--seconds", type=float, default=2, help="the least that each repeat lasts (default: 2)")
    on_gpus.add_argument("--budget", type=float, default=math.inf, help="end after this many seconds")
    on_gpus.add_argument("--logs", type=Path, default=BUILD / "bench-logs", help="the folder for each side's output")
    on_gpus.add_argument("--rehearse", action="store_true", help="run them tiny, on any device, and give no figures")
    return parser


def take_gpus(wanted, version):
    """Leaves only the GPUs that are to be measured visible, and gives their number."""
    is_able = "with CUDA" in version or os.environ.get("GPUTRAIN_ACCELERATOR")
    if wanted and not is_able:
        sys.exit(f"bench: {version} cannot use GPUs\n  use ./dev --variant cuda13 bench, or cuda12")
    if wanted == 0 or (wanted is None and not (is_able and cards.any_visible())):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return 0
    for count in [wanted] if wanted else [2, 1]:
        try:
            os.environ["CUDA_VISIBLE_DEVICES"] = cards.free_now(count)
            return count
        except cards.Busy as error:
            reason = error
    sys.exit(f"{reason}\n  the benchmark takes only free GPUs: see `gputrain gpus`, or measure the CPU with --gpus 0")


def set_up_cpu(options, version):
    os.environ["OMP_NUM_THREADS"] = "1"
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    cpus = Path("/proc/cpuinfo").read_text()
    processor = re.search(r"model name\s*: (.*)", cpus)[1]
    precision = options.precision or ("bf16" if "avx512_bf16" in cpus else "fp32")
    print(f"{version}; two ranks of one thread on {processor}")
    print(f"Both sides in {precision}. Medians of {options.repeats}, with the lowest and the highest")
    return precision


def set_up_gpus(options, version, gpus):
    launcher = ["gputrain", "run", "--allow-login-node", "--gpus", gpus, "--ranks", 1, "--run-dir", "describe"]
    peer = json.loads(run(*launcher, "--", sys.executable, PEER, "describe").stdout.splitlines()[-1])
    if not peer["device"] and not options.rehearse:
        sys.exit(f"bench: PyTorch {peer['version']} of {sys.executable} sees no GPU\n  use one built for this driver")
    # A cache of its own, so that no peer starts from choices made on another day.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path("inductor").resolve())
    options.logs.mkdir(parents=True, exist_ok=True)
    if options.rehearse:
        print(f"{version}; PyTorch {peer['version']}. A rehearsal, which measures nothing")
    else:
        print(f"{version}; PyTorch {peer['version']}; {gpus} x {peer['device']}; {len(os.sched_getaffinity(0))} CPUs")
        print(f"Medians of {options.repeats} times {options.seconds:g} s or more, with the lowest and the highest")
    return options.precision or ("bf16" if peer["bf16"] else "fp16")


def main():
    began = time.monotonic()
    parser = make_parser()
    options = parser.parse_args()
    options.data, options.logs = options.data.resolve(), options.logs.resolve()
    if unknown := set(options.parts) - {*PARTS, *LANGUAGE_PARTS}:
        parser.error(f"there is no part {unknown.pop()}")
    if options.repeats < 1 or options.seconds <= 0 or options.budget <= 0 or (options.gpus or 0) < 0:
        parser.error("--repeats, --seconds and --budget must be above 0, and --gpus at least 0")
    if os.environ.get("GPUTRAIN_ACCELERATOR") and not options.rehearse:
        parser.error("a simulated accelerator gives no figures: run on a real GPU, or add --rehearse")
    if options.rehearse:
        options.parts, options.seconds, options.repeats = options.parts or ["speed"], 0.001, 1
        if other := set(options.parts) - {*GPU_PARTS, "language"}:
            parser.error(f"the part {other.pop()} cannot be rehearsed")
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")

    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["XDG_STATE_HOME"] = folder
        version = run("gputrain-train", "--version").stdout.strip()
        gpus = take_gpus(options.gpus, version)
        own_method = GPU_PARTS if gpus or options.rehearse else {}
        parts = options.parts or [part for part in (*PARTS, *LANGUAGE_PARTS) if not gpus or part not in CPU_PARTS]
        if gpus and (part := next((part for part in parts if part in CPU_PARTS), None)):
            parser.error(f"the part {part} measures CPU ranks: add --gpus 0")
        if options.precision == "fp16" and not own_method:
            parser.error("fp16 is measured on GPUs alone")
        if set(parts) - {*own_method, *LANGUAGE_PARTS} and not (options.data / "train-images-idx3-ubyte.gz").exists():
            remedy = "run `./dev exec gputrain fetch fashion-mnist`, and name its folder with --data"
            parser.error(f"{options.data} has no Fashion-MNIST: {remedy}")
        if "speed" in parts and own_method:
            parts = [part for part in parts if part != "memory"]

        precision = set_up_gpus(options, version, gpus) if own_method else set_up_cpu(options, version)
        sides = Sides(gpus, options.repeats, precision, options.data)
        on_gpus = GpuSides(
            gpus, options.repeats, options.seconds, options.budget, options.logs, options.rehearse, began
        )
        for part in parts:
            with reported(part):
                if part in own_method:
                    own_method[part](on_gpus, options.models, precision)
                elif part in LANGUAGE_PARTS:
                    LANGUAGE_PARTS[part](sides, options.rehearse)
                else:
                    PARTS[part](sides, options.models)
    if problems:
        logs = f"\nEach side's output is in {options.logs}" if own_method else ""
        sys.exit("\nNot measured as intended:\n" + "\n".join(f"- {problem}" for problem in problems) + logs)


if __name__ == "__main__":
    main()
