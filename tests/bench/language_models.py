"""The model and the token files on which fine-tuning is measured. Speed depends on lengths, and not on words."""

import json
import random
from pathlib import Path

from language_data import write_token_file

NAME = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
TINY = {**SHAPE, "vocab_size": 256, "hidden_size": 72, "intermediate_size": 64, "num_hidden_layers": 2}


def write_random_model(folder, shape):
    import torch
    from safetensors.torch import save_file

    width, inner = shape["hidden_size"], shape["intermediate_size"]
    keys = width // shape["num_attention_heads"] * shape["num_key_value_heads"]
    matrices = {f"self_attn.{name}_proj": (rows, width) for name, rows in zip("qkvo", (width, keys, keys, width))}
    matrices.update({"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)})
    torch.manual_seed(0)
    tensors = {"embed_tokens": torch.randn(shape["vocab_size"], width) / 50, "norm": torch.ones(width)}
    for layer in range(shape["num_hidden_layers"]):
        tensors.update({f"layers.{layer}.{name}": torch.randn(size) / 50 for name, size in matrices.items()})
        tensors.update({f"layers.{layer}.{name}_layernorm": torch.ones(width) for name in ("input", "post_attention")})
    Path(folder).mkdir(exist_ok=True)
    weights = {f"model.{name}.weight": tensor.bfloat16() for name, tensor in tensors.items()}
    save_file(weights, Path(folder, "model.safetensors"), {"format": "pt"})
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16", **shape}
    Path(folder, "config.json").write_text(json.dumps(config))
    return Path(folder).resolve()


def write_full_rows(path, count, length):
    draw = random.Random(0)
    return write_token_file(path, [draw.choices(range(256), k=length) for _ in range(count)])


def write_chats(path, count, length):
    """As long as the chats of `write_fortune_chats` are for SmolLM2: a fixed prompt, and a log-normal answer."""
    draw, prompt, records = random.Random(0), 37, []
    for _ in range(count):
        answer = min(max(round(draw.lognormvariate(3.36, 0.85)), 1), length - prompt)
        records.append((draw.choices(range(256), k=prompt + answer), [0] * prompt + [1] * answer))
    return write_token_file(path, records)
