"""The decoder computes what transformers and PEFT do, and refuses by name what it does not implement."""

import json
from pathlib import Path

import numpy as np
import pytest
from harness import run
from language_data import write_token_file
from language_models import (
    TINY,
    random_records,
    weight_shapes,
    write_config,
    write_random_adapter,
    write_random_model,
)
from language_peer import ask_peer, largest_relative_error
from safetensors import safe_open

# They take every path of the attention: one token, equal lengths, and more than one mask covers on a GPU.
RECORDS = random_records([2, 30, 17, 2, 17, 45, 9, 12, 20, 1030, 20, 5])
LLAMA3 = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 128}
YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 1024}
QWEN2 = {**TINY, "model_type": "qwen2"}
QWEN3 = {**TINY, "model_type": "qwen3", "head_dim": 16}
SLIDING = {"use_sliding_window": True, "sliding_window": 6}
MODELS = {
    "llama2": {**TINY, "num_key_value_heads": 4, "pad_token_id": 7, "rope_scaling": {"type": "linear", "factor": 2}},
    "llama3": {
        **TINY,
        "tie_word_embeddings": True,
        "rope_theta": 5e5,
        "rope_scaling": {"rope_type": "llama3", **LLAMA3},
    },
    "biases": {**TINY, "attention_bias": True, "mlp_bias": True, "rope_parameters": {"rope_theta": 300}},
    "mistral": {**TINY, "model_type": "mistral", "head_dim": 16, "sliding_window": 11, "rms_norm_eps": 1e-2},
    "qwen2": {**QWEN2, **SLIDING, "max_window_layers": 1, "rope_scaling": YARN},
    "qwen2-no-window": {**QWEN2, "sliding_window": 6, "max_window_layers": 0, "tie_word_embeddings": True},
    "qwen3": {**QWEN3, **SLIDING, "sliding_window": 100, "layer_types": ["sliding_attention", "full_attention"]},
    "chunks": {**TINY, "vocab_size": 20000, "num_hidden_layers": 1},
}
ADAPTERS = {
    "llama3": {},
    "qwen2": {"targets": ["q_proj", "v_proj", "up_proj"], "use_rslora": True},
    "qwen3": {"rank": 3},
}
CASES = [*MODELS, *(f"{name}+lora" for name in ADAPTERS)]

pytestmark = pytest.mark.xdist_group("decoder")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The models, the adapters, and the peer's results for each case."""
    folder, jobs = tmp_path_factory.mktemp("decoders"), []
    write_token_file(folder / "tokens", RECORDS)
    for case in CASES:
        model = dict(zip(("model", "adapter"), write_case(folder, case)))
        jobs.append({"job": "gradients", "examples": RECORDS, "output": folder / f"{case}.peer", **model})
    ask_peer(*jobs, {"job": "save", "model": folder / "qwen3", "output": folder / "saved"})
    return folder


def write_case(folder, case):
    """Gives the model, and its adapter if it has one."""
    name = case.removesuffix("+lora")
    model = write_random_model(folder / name, MODELS[name], shards=3 if name == "mistral" else 1)
    return model, write_random_adapter(folder / case, MODELS[name], **ADAPTERS[name]) if case != name else None


def worst_error(folder, case, precision="fp32", options=(), model=None):
    name = case.removesuffix("+lora")
    words = [folder / (model or name), folder / "tokens", "ours", precision, *options]
    run("test-decoder", *words, *([folder / case] if case != name else []))
    return largest_relative_error("ours", folder / f"{case}.peer")


@pytest.mark.parametrize("case", CASES)
def test_logits_and_gradients_match_transformers(folder, case):
    assert worst_error(folder, case) < 2e-5
    assert "no second derivative" in safe_open("ours", "np").metadata()["second_order"]


def test_a_folder_that_transformers_saved_gives_the_same(folder):
    assert len(list((folder / "saved").glob("*.safetensors"))) > 1
    assert worst_error(folder, "qwen3", model="saved") < 2e-5


@pytest.mark.parametrize("case", ["mistral", "qwen3+lora"])
def test_recompute_gives_the_same(folder, case):
    assert worst_error(folder, case, options=["recompute"]) < 2e-5


def test_bf16_is_close(folder):
    assert worst_error(folder, "qwen3+lora", "bf16") < 0.1


def refusal(*options):
    return run("gputrain-finetune", "--model", "model", "--data", "tokens", "--check", *options, code=2).stderr


@pytest.mark.parametrize(
    "change, named",
    [
        ({"model_type": "gemma2"}, 'model_type to "gemma2"'),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "rope_scaling.rope_type"),
        ({"rope_parameters": {**YARN, "mscale": 2}}, "rope_parameters.mscale"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"hidden_size": "32"}, "hidden_size"),
        ({"vocab_size": None}, "has no vocab_size"),
        ({"rms_norm_eps": None}, "has no rms_norm_eps"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2."),
        ({"num_hidden_layers": 1}, "has model.layers.1."),
        ({"intermediate_size": 50}, "where [32, 50] is needed"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings"),
    ],
)
def test_a_config_is_refused_by_name(change, named):
    write_config(write_random_model("model"), {**TINY, **change})
    assert named in refusal()


@pytest.mark.parametrize(
    "change, named",
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"r": 5}, "where [5, 48] is needed"),
    ],
)
def test_an_adapter_is_refused_by_name(change, named):
    write_random_model("model")
    assert named in refusal("--adapter", write_random_adapter("adapter", **change))


def test_the_estimate_counts_every_parameter(folder):
    for name in ("biases", "qwen2-no-window", "qwen3"):
        answer = run("gputrain-finetune", "--model", folder / name, "--data", folder / "tokens", "--check", "--json")
        shapes = weight_shapes(json.loads(Path(folder, name, "config.json").read_text()))
        assert json.loads(answer.stdout)["parameters"] == sum(map(np.prod, shapes.values()))
