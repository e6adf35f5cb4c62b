"""Asks transformers and PEFT about the rows that gputrain-finetune trains on."""

import json

import numpy as np
from harness import BUILD, ROOT, TOOLS, need, run
from safetensors.numpy import load_file

PADDING, FIRST, CONTEXT, TRAINED = range(4)


def ask_peer(*jobs):
    """One process answers all, since its imports take far longer than a small model does."""
    need((TOOLS / "python").exists(), "transformers and PEFT, which `./dev test` installs")
    program = [TOOLS / "python", ROOT / "tests/programs/peft_reference.py"]
    env = {"HF_HUB_OFFLINE": 1, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": 1}
    return json.loads(run(*program, input=json.dumps(jobs, default=str), env=env, timeout=1800).stdout)


def largest_relative_error(our_file, their_file):
    """Over the loss, the logits and each gradient that test-decoder writes, as a share of that tensor's norm."""
    ours, theirs = load_file(our_file), load_file(their_file)
    assert ours.keys() == theirs.keys()
    # Softmax ignores what a key's bias adds to all scores alike, so that gradient is small and rounding weighs more.
    scale = {key: np.linalg.norm(theirs[key.replace("k_proj.bias", "q_proj.bias")]) for key in theirs}
    errors = {key: np.linalg.norm(ours[key] - theirs[key]) / scale[key] for key in theirs}
    print(max(errors.items(), key=lambda item: item[1]))
    return np.max(list(errors.values()))


def examples_in(rows):
    examples = []
    for row in rows:
        for token, role in zip(*row):
            if role == FIRST:
                examples.append(([], []))
            if role != PADDING:
                examples[-1][0].append(token)
                examples[-1][1].append(role == TRAINED)
    return examples


def packed_rows(model, data, seq_len, hold_out, batch_size, steps):
    """The examples of each step, and those that are held out."""
    words = [model, data, seq_len, hold_out, batch_size, steps]
    rows = json.loads(run(BUILD / "bin/test-packed_rows", *words).stdout)
    return [examples_in(step) for step in rows["steps"]], examples_in(rows["held_out"])
