"""One rank of LoRA fine-tuning with transformers and PEFT at their best. It logs as gputrain does, to peer.jsonl."""

import argparse
import json
import os
import sys
import time
from pathlib import Path

import peft
import torch
import transformers
from torch import distributed
from torch.nn.utils.rnn import pad_sequence

sys.path.append(str(Path(__file__).parents[1] / "support"))

from language_data import read_token_file  # noqa: E402

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def padded(examples, device):
    """To the longest of them, as Hugging Face's collators do. Full rows get no mask, so that SDPA needs none."""
    tokens = [torch.tensor(ids) for ids, _ in examples]
    labels = [ids.masked_fill(torch.tensor(trained) == 0, -100) for ids, (_, trained) in zip(tokens, examples)]
    batch = {"input_ids": pad_sequence(tokens, True), "labels": pad_sequence(labels, True, -100)}
    if len({len(ids) for ids in tokens}) > 1:
        batch["attention_mask"] = pad_sequence([torch.ones_like(ids) for ids in tokens], True)
    if device.type == "cuda":
        return {name: tensor.pin_memory().to(device, non_blocking=True) for name, tensor in batch.items()}
    return batch


def load(options, device, shapes_vary):
    base = transformers.AutoModelForCausalLM.from_pretrained(
        options.model, dtype=DTYPES[options.precision], attn_implementation="sdpa"
    )
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")).to(device)
    for layer in model.modules():  # or each input is copied to float32, only for autocast to copy it back
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.cast_input_dtype_enabled = False
    if options.compile:
        # Block by block, all share one compilation, which takes a minute and not ten.
        for block in base.model.layers:
            block.compile(dynamic=shapes_vary, backend=options.backend)
        base.loss_function = torch.compile(base.loss_function, dynamic=shapes_vary, backend=options.backend)
    return model.train()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "data", "precision"):
        parser.add_argument(f"--{name}", required=True)
    for name in ("examples", "max-steps", "log-every"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--backend", default="inductor", help="aot_eager generates no kernels, for a rehearsal")
    options = parser.parse_args()
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    records = read_token_file(options.data)
    model = load(options, device, len({len(ids) for ids, _ in records}) > 1)
    if ranks > 1:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, broadcast_buffers=False)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 2e-4, fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=options.precision == "fp16")

    began, tokens, size = time.time(), 0, options.examples * ranks
    for step in range(1, options.max_steps + 1):
        examples = records[(step - 1) * size : step * size]
        tokens += sum(len(ids) for ids, _ in examples)
        with torch.autocast(device.type, DTYPES[options.precision], enabled=options.precision != "fp32"):
            loss = model(**padded(examples[rank::ranks], device), use_cache=False).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if step % options.log_every == 0 and rank == 0:
            line = {"step": step, "loss": loss.item(), "time": time.time()}
            seconds = line["time"] - began
            line.update(tokens_per_second=tokens / seconds, step_seconds=seconds / options.log_every)
            if device.type == "cuda":
                line["peak_gpu_bytes"] = torch.cuda.max_memory_reserved()
            with open("peer.jsonl", "a") as file:
                print(json.dumps(line), file=file)
            began, tokens = time.time(), 0
    if ranks > 1:
        distributed.barrier()
    os._exit(0)  # a clean exit can hang while Gloo's threads are alive


if __name__ == "__main__":
    main()
