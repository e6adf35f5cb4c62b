"""gputrain-finetune against transformers with PEFT: speed, memory and the start, beside their targets."""

import contextlib
import dataclasses
import json
import random
import re
import subprocess
import sys
import time
from pathlib import Path

from harness import descendants, environment, run
from language_data import write_token_file
from language_models import SMOLLM2, SMOLLM2_CONFIG, TINY, write_full_rows, write_random_model
from measuring import KEEP_MEMORY, Figures, Sides, peak_megabytes, reported, row, table
from steady import lines_of

PEER = Path(__file__).with_name("peft_peer.py")
PEERS = {"eager": [], "compiled": ["--compile"]}
# The first lines hold the compilation, for two shapes, and the growth of the heap.
WARM_UP_LINES = 2
# These have a few more tokens than one of our rows. It is also the default batch of Hugging Face's Trainer.
CHATS_OF_ROW = 8


@dataclasses.dataclass
class Tuning:
    sides: Sides
    model: Path
    length: int
    text_rows: int  # of a rank, in a step
    chat_rows: int
    log_every: int
    is_rehearsal: bool = False

    def command(self, side, data, lines):
        common = ["--model", self.model, "--data", data, "--precision", self.sides.precision]
        common += ["--max-steps", lines * self.log_every, "--log-every", self.log_every]
        Path("peer.jsonl").unlink(missing_ok=True)
        rows = self.chat_rows if data == "chats.tokens" else self.text_rows
        if side in PEERS:
            examples = rows * CHATS_OF_ROW if data == "chats.tokens" else rows
            common += ["--backend", "aot_eager"] if self.is_rehearsal else []
            return self.sides.launcher(sys.executable, PEER, *common, "--examples", examples, *PEERS[side])
        shape = ["--seq-len", self.length, "--batch-size", rows * self.sides.ranks, "--no-eval"]
        return self.sides.launcher("gputrain-finetune", *common, *shape)

    def lines(self, side, data, count):
        run(*self.command(side, data, count), env=KEEP_MEMORY if side in PEERS else None, timeout=1800)
        return lines_of(Path("peer.jsonl" if side in PEERS else "run/metrics.jsonl"))

    def rates(self, side, data):
        lines = self.lines(side, data, WARM_UP_LINES + self.sides.repeats)
        return Figures([line["tokens_per_second"] for line in lines[WARM_UP_LINES:]])

    def megabytes(self, side):
        # PyTorch cannot use the simulated GPU of a rehearsal.
        if self.sides.gpus and not (self.is_rehearsal and side in PEERS):
            return Figures([self.lines(side, "text.tokens", 2)[-1]["peak_gpu_bytes"] / 1e6])
        return Figures([peak_megabytes(self.command(side, "text.tokens", 2))])

    def seconds_to_start(self, side):
        def once():
            began = time.time()
            (line,) = dataclasses.replace(self, text_rows=1, log_every=1).lines(side, "text.tokens", 1)
            return line["time"] - line["step_seconds"] - began

        return Figures([once() for _ in range(self.sides.repeats)])

    def megabytes_of_rank_one(self, *options):
        """Rank 0 also has the copy that a checkpoint is written from, which would flatter sharding."""
        program = ["gputrain-finetune", "--model", self.model, "--data", "text.tokens", "--precision", "fp32"]
        program += ["--lora-rank", 0, "--seq-len", 16, "--batch-size", 4, "--max-steps", 2, "--no-eval", *options]
        words, peak = [str(word) for word in self.sides.launcher(*program, ranks=4)], 0
        with subprocess.Popen(words, env=environment(), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as job:
            while job.poll() is None:
                for pid in descendants(job.pid):
                    with contextlib.suppress(OSError):
                        if b"RANK=1" in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
                            status = Path(f"/proc/{pid}/status").read_text()
                            peak = max(peak, sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status))))
                time.sleep(0.03)
        assert job.returncode == 0, words
        return Figures([peak * 1024 / 1e6])


def write_chats(path, count, length):
    """As long as the chats of `write_fortune_chats` are for SmolLM2: a fixed prompt, and a log-normal answer."""
    draw, prompt, records = random.Random(0), 37, []
    for _ in range(count):
        answer = min(max(round(draw.lognormvariate(3.36, 0.85)), 1), length - prompt)
        records.append((draw.choices(range(256), k=prompt + answer), [0] * prompt + [1] * answer))
    write_token_file(path, records)


def set_up(sides, is_rehearsal):
    if is_rehearsal:
        tuning = Tuning(sides, Path(write_random_model("model", TINY)).resolve(), 64, 1, 1, 1, is_rehearsal=True)
    elif sides.gpus:  # the bundle has no network
        tuning = Tuning(sides, Path(write_random_model("model", SMOLLM2_CONFIG)).resolve(), 512, 32, 32, 5)
    else:
        fetched = json.loads(run("gputrain", "fetch", "--json", SMOLLM2, timeout=1800).stdout)
        tuning = Tuning(sides, Path(fetched[0]["path"]), 512, 4, 1, 1)
    # Twice what is needed, so that no epoch ends.
    steps = 2 * (WARM_UP_LINES + sides.repeats) * tuning.log_every * sides.ranks
    write_full_rows("text.tokens", steps * tuning.text_rows, tuning.length)
    write_chats("chats.tokens", steps * tuning.chat_rows * CHATS_OF_ROW, tuning.length)
    return tuning


def language(sides, is_rehearsal):
    tuning = set_up(sides, is_rehearsal)
    table("SmolLM2-135M, LoRA of rank 16", "gputrain", "PEFT", "PEFT with `torch.compile`", "Ratio", "Target")

    def compare(name, measure, ratio_of, target, peers=PEERS):
        with reported(name):
            ours, *theirs = figures = [measure(side) for side in ("gputrain", *peers)]
            cells = ["ran" if is_rehearsal else each.shown() for each in figures] + [""] * (len(PEERS) - len(peers))
            ratio = ratio_of(ours.median, [each.median for each in theirs])
            row(name, *cells, "rehearsed" if is_rehearsal else f"**{ratio:.2f}**", target)

    for name, data, target in [("Full rows", "text.tokens", 1.1), ("Chats", "chats.tokens", 2)]:
        rates = lambda side, data=data: tuning.rates(side, data)  # noqa: E731
        compare(f"{name}, tokens/s", rates, lambda ours, theirs: ours / max(theirs), f"at least {target}")
    compare("Peak memory, MB", tuning.megabytes, lambda ours, theirs: ours / min(theirs), "at most 0.6")
    start = "Command to first step, s"
    compare(start, tuning.seconds_to_start, lambda ours, theirs: min(theirs) / ours, "at least 5", ["eager"])


def sharding(sides, is_rehearsal):
    tuning = set_up(sides, is_rehearsal)
    table("Full fine-tune on four CPU ranks", "Unsharded", "`--shard-parameters`", "Ratio", "Target")
    whole, share = (tuning.megabytes_of_rank_one(*each) for each in (["--shard-optimizer=no"], ["--shard-parameters"]))
    row(
        "A rank's own memory, MB",
        whole.shown(),
        share.shown(),
        f"**{share.median / whole.median:.2f}**",
        "at most 0.35",
    )
