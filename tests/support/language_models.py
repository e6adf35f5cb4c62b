"""Models and adapters with random weights, in Hugging Face's formats. It needs only Python's own library."""

import json
import math
import random
from pathlib import Path

from language_data import write_token_file

TINY = {
    "model_type": "llama",
    "vocab_size": 260,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
}
SMOLLM2 = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_CONFIG = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100000,
    "tie_word_embeddings": True,
}


def linear_shapes(config):
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    attention = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)}
    mlp = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    return {
        f"model.layers.{layer}.{part}.{name}_proj": shape
        for layer in range(config["num_hidden_layers"])
        for part, shapes in (("self_attn", attention), ("mlp", mlp))
        for name, shape in shapes.items()
    }


def weight_shapes(config):
    table, norm = (config["vocab_size"], config["hidden_size"]), (config["hidden_size"],)
    shapes = {"model.embed_tokens.weight": table, "model.norm.weight": norm}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = table
    for name, shape in linear_shapes(config).items():
        shapes[f"{name}.weight"] = shape
        has_bias = config.get("mlp_bias" if ".mlp." in name else "attention_bias")
        if has_bias or (config["model_type"] == "qwen2" and name[-7:] in (".q_proj", ".k_proj", ".v_proj")):
            shapes[f"{name}.bias"] = shape[:1]
    for layer in range(config["num_hidden_layers"]):
        for name in ("input_layernorm", "post_attention_layernorm"):
            shapes[f"model.layers.{layer}.{name}.weight"] = norm
        for name in ("q_norm", "k_norm") if config["model_type"] == "qwen3" else ():
            shapes[f"model.layers.{layer}.self_attn.{name}.weight"] = (config["head_dim"],)
    return shapes


def write_random_tensors(path, shapes, generator):
    """In bfloat16. A norm's values are from 0.5 to 2, and the others near 0.4 / sqrt(columns), with either sign."""
    header, pieces, size = {"__metadata__": {"format": "pt"}}, [], 0
    for name, shape in shapes.items():
        data = bytearray(generator.randbytes(2 * math.prod(shape)))
        high = 63 if "norm" in name else 62 - round(math.log(shape[-1], 16))  # the sign, and 7 bits of the exponent
        data[1::2] = data[1::2].translate(bytes([high, high if "norm" in name else high + 128] * 128))
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [size, size := size + len(data)]}
        pieces.append(data)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with Path(path).open("wb") as file:
        file.writelines([len(text).to_bytes(8, "little"), text, *pieces])


def write_config(folder, config):
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(config))
    return folder


def write_random_model(folder, config=TINY, seed=0, shards=1):
    """Without a tokenizer, so it trains on token files. `language_data.tiny_tokenizer` adds one."""
    write_config(folder, config)
    shapes, generator = weight_shapes(config), random.Random(seed)
    names = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)] if shards > 1 else []
    places = {name: names[n % shards] if names else "model.safetensors" for n, name in enumerate(shapes)}
    for file in sorted(set(places.values())):
        write_random_tensors(Path(folder, file), {n: s for n, s in shapes.items() if places[n] == file}, generator)
    if names:
        Path(folder, "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder


def write_random_adapter(folder, config=TINY, rank=4, targets=None, **settings):
    targets = targets or ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    shapes = {}
    for name, (rows, columns) in linear_shapes(config).items():
        if name.rsplit(".", 1)[1] in targets:
            shapes[f"base_model.model.{name}.lora_A.weight"] = (rank, columns)
            shapes[f"base_model.model.{name}.lora_B.weight"] = (rows, rank)
    Path(folder).mkdir(parents=True, exist_ok=True)
    write_random_tensors(Path(folder, "adapter_model.safetensors"), shapes, random.Random(1))
    basics = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": 2, "target_modules": targets}
    Path(folder, "adapter_config.json").write_text(json.dumps({**basics, **settings}))
    return folder


def random_records(lengths, vocabulary=260, seed=0):
    """Every other record has tokens that are not trained on: at its start, in its middle and at its end."""
    generator, records = random.Random(seed), []
    for number, length in enumerate(lengths):
        trained = [number % 2 == 0 or length < 8 or (n % 7 >= 3 and n < length - 1) for n in range(length)]
        records.append(([generator.randrange(vocabulary) for _ in range(length)], trained))
    return records


def write_full_rows(path, count, length):
    generator = random.Random(0)
    return write_token_file(path, [generator.choices(range(256), k=length) for _ in range(count)])
