"""gputrain-finetune from end to end, on small random models."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest
from harness import gpus, largest_difference, metrics, read_json, run, weights
from language_data import tiny_tokenizer, write_token_file
from language_models import TINY, random_records, write_config, write_random_model
from language_peer import ask_peer, packed_rows

RECORDS = random_records([5 + n * 7 % 50 for n in range(60)])
FINETUNE = ["gputrain-finetune", "--model", "model", "--data", "tokens", "--seq-len", 64]
TRAIN = [*FINETUNE, "--batch-size", 5, "--lr", 0.01, "--log-every", 1]
EXACT = [*TRAIN, "--precision", "fp32"]
LLAMA_8B = {
    **TINY,
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


@pytest.fixture(autouse=True)
def inputs(isolated):
    tiny_tokenizer(write_random_model("model", {**TINY, "tie_word_embeddings": True}))
    write_token_file("tokens", RECORDS)


def on_ranks(count, run_dir, *program, **options):
    return run("gputrain", "run", "--gpus", 0, "--ranks", count, "--run-dir", run_dir, "--", *program, **options)


def evaluate(*options):
    return json.loads(run(*FINETUNE, "--evaluate", "--json", "--precision", "fp32", *options).stdout)["val_loss"]


def files_of(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def test_each_example_is_trained_on_once_or_held_out():
    write_token_file("twice", RECORDS + RECORDS[:30])
    [everything], held_out = packed_rows("model", "twice", 64, 0.2, 1000, 1)
    count = lambda examples: Counter((tuple(tokens), tuple(trained[1:])) for tokens, trained in examples)  # noqa: E731
    assert count(everything) + count(held_out) == count(RECORDS + RECORDS[:30])
    assert 18 <= len(held_out) <= 19 and not count(everything) & count(held_out)


@pytest.mark.slow
def test_training_follows_the_peer_and_its_results_load_there():
    steps, held_out = packed_rows("model", "tokens", 64, 0.05, 5, 8)
    settings = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False}
    Path("other.jinja").write_text("{{ messages[0].content }}!")
    train = [*EXACT, "--max-steps", 8]
    run(*train, "--run-dir", "lora")
    run(*train, "--run-dir", "full", "--lora-rank", 0, "--chat-template", "other.jinja")
    run(
        "gputrain-finetune", "--model", "model", "--adapter", "lora/adapter", "--merge", "merged", "--precision", "fp32"
    )
    loss, curve = {"job": "loss", "examples": held_out}, {"job": "curve", "steps": steps, "lr": 0.01, "model": "model"}
    *losses, _, full_curve, lora_curve, own_template, other_template = ask_peer(
        {**loss, "model": "model"},
        {**loss, "model": "model", "adapter": "lora/adapter"},
        {**loss, "model": "merged"},
        {**loss, "model": "full/model"},
        {"job": "new_adapter", "model": "model", "output": "start", **settings},
        curve,
        {**curve, "adapter": "start"},
        {"job": "render", "folder": "lora/adapter"},
        {"job": "render", "folder": "full/model"},
    )
    lora, full = metrics("lora")[-1]["val_loss"], metrics("full")[-1]["val_loss"]
    assert losses == pytest.approx([evaluate(), lora, lora, full], rel=1e-5) and abs(losses[0] - lora) > 0.01
    assert evaluate("--adapter", "lora/adapter", "--seed", 3) == pytest.approx(lora, rel=1e-6)
    assert (own_template, other_template) == ("<|im_start|>user\na<|im_end|>\n", "a!")

    run(*train, "--run-dir", "continued", "--adapter", "start")
    assert [line["loss"] for line in metrics("full")] == pytest.approx(full_curve, rel=1e-4)
    assert [line["loss"] for line in metrics("continued")] == pytest.approx(lora_curve, rel=1e-4)
    assert read_json("continued/adapter/adapter_config.json")["lora_alpha"] == 12
    for line, examples in zip(metrics("lora"), steps):
        tokens = sum(len(example[0]) for example in examples)
        assert line["tokens_per_second"] * line["step_seconds"] == pytest.approx(tokens, rel=1e-3)


@pytest.mark.parametrize("rank", [4, 0])
def test_ranks_micro_batches_and_recompute_change_only_the_rounding(rank):
    train = [*EXACT, "--epochs", 1, "--lora-rank", rank, "--optimizer", "sgd", "--lr", 0.3]
    run(*train, "--run-dir", "one")
    on_ranks(3, "three", *train, "--micro-batch", 1, "--recompute")
    assert largest_difference(weights("one"), weights("three")) < 1e-5
    assert metrics("one")[-1]["val_loss"] == pytest.approx(metrics("three")[-1]["val_loss"], rel=1e-5)


@pytest.mark.parametrize("rank, result", [(4, "adapter"), (0, "model")])
def test_sharding_changes_only_the_rounding_and_resumes_on_other_ranks(rank, result):
    train = [*EXACT, "--lora-rank", rank, "--optimizer", "sgd", "--momentum", 0.9, "--lr", 0.3, "--clip-norm", 0.5]
    run(*train, "--max-steps", 7, "--run-dir", "whole")
    on_ranks(3, "shards", *train, "--shard-parameters", "--max-steps", 3, "--micro-batch", 1, "--recompute")
    on_ranks(2, "shards", *train, "--shard-parameters", "--max-steps", 7)
    name = f"{result}/{'adapter_' * (rank > 0)}model.safetensors"
    assert largest_difference(weights("whole", name), weights("shards", name)) < 1e-5
    start = ["--adapter" if rank else "--model", f"shards/{result}", "--shard-parameters"]
    printed = on_ranks(2, "evaluation", *EXACT, *start, "--lora-rank", rank, "--evaluate", "--json").stdout
    assert json.loads(printed)["val_loss"] == pytest.approx(metrics("whole")[-1]["val_loss"], rel=1e-5)


@pytest.mark.parametrize("rank, result", [(4, "adapter"), (0, "model")])
def test_a_resumed_run_gives_the_same_bytes_and_the_mirror_gets_them(rank, result):
    train = [*TRAIN, "--precision", "bf16", "--lora-rank", rank]
    run(*train, "--max-steps", 9, "--run-dir", "whole")
    run(*train, "--max-steps", 4, "--run-dir", "parts")
    run("gputrain", "run", "--gpus", 0, "--run-dir", "parts", "--mirror", "mirror", "--", *train, "--max-steps", 9)
    assert files_of(f"whole/{result}") == files_of(f"parts/{result}") == files_of(f"mirror/{result}")
    assert all(("lora_" in name) == (rank > 0) for name in weights("parts"))
    shutil.rmtree(f"parts/{result}")
    run(*train, "--max-steps", 9, "--run-dir", "parts")
    assert files_of(f"whole/{result}") == files_of(f"parts/{result}")

    write_random_model("model", {**TINY, "tie_word_embeddings": True}, seed=1)
    assert "model was" in run(*train, "--max-steps", 12, "--run-dir", "parts", code=2).stderr


def test_examples_that_were_trained_on_never_count_as_held_out():
    run(*EXACT, "--max-steps", 1, "--run-dir", "some")
    run(*EXACT, "--max-steps", 1, "--run-dir", "all", "--no-eval", "--lora-rank", 0)
    for options, remedy in [
        (["--adapter", "some/adapter", "--hold-out", 0.5], "--hold-out 0.05"),
        (["--adapter", "some/adapter", "--seq-len", 20], "--seq-len 64"),
        (["--model", "all/model"], "as --val-data"),
    ]:
        assert remedy in run(*FINETUNE, "--evaluate", *options, code=2).stderr
    assert evaluate("--model", "all/model", "--val-data", "tokens") > 0


@pytest.mark.parametrize(
    "options, complaint",
    [
        (["--graph"], "--graph needs steps of one shape"),
        (["--evaluate", "--run-dir", "lora"], "write --adapter RUN/adapter"),
        (["--merge", "new"], "--merge needs --adapter"),
        (["--adapter", "model"], "has no adapter_config.json"),
        (["--data", "high"], "has the token 260"),
    ],
)
def test_a_mistake_is_named_before_the_job(options, complaint):
    write_token_file("high", [[1, 260]])
    assert complaint in run(*FINETUNE, *options, "--check", code=2).stderr


def test_a_merge_that_rounds_the_change_away_says_so():
    run(*FINETUNE, "--batch-size", 5, "--max-steps", 1, "--lr", 1e-6, "--precision", "fp32", "--run-dir", "lora")
    merge = [*FINETUNE, "--adapter", "lora/adapter", "--merge"]
    assert "rounding error of bfloat16" in run(*merge, "half", "--precision", "bf16").stderr
    assert "warning" not in run(*merge, "single", "--precision", "fp32").stderr


def test_an_adapter_on_the_wrong_model_is_noticed():
    run(*EXACT, "--max-steps", 1, "--run-dir", "lora")
    adapted = [*FINETUNE, "--adapter", "lora/adapter"]
    assert "warning" not in run(*adapted, "--merge", "merged").stderr
    for action in [["--evaluate"], ["--merge", "twice"], ["--check"]]:
        assert "would count twice" in run(*adapted, "--model", "merged", *action, code=2).stderr
    write_random_model("model", {**TINY, "tie_word_embeddings": True}, seed=1)
    assert "trained on other weights" in run(*adapted, "--evaluate").stderr


@pytest.mark.parametrize("options, code", [([], 2), (["--check"], 0)])
def test_a_hub_name_without_its_prefix_gets_a_hint(options, code):
    assert "hf:ORG/NAME" in run(*FINETUNE, "--model", "Qwen/Qwen3-8B", *options, code=code).stderr


def test_the_check_says_from_the_config_alone_what_would_fit():
    check = ["gputrain-finetune", "--model", write_config("large", LLAMA_8B), "--data", "tokens", "--check", "--json"]
    answer = run(*check, env=gpus({"total_mib": 24000}))
    estimate = json.loads(answer.stdout)
    assert estimate["parameters"] == 8_030_261_248 and 16e9 < estimate["weights_bytes"] < 16.5e9
    assert re.search("this run needs about .* and this machine's", answer.stderr)
    options = re.search(r"on cards of 24 GB: add (.*) \(", answer.stderr)[1].split()
    assert json.loads(run(*check, *options).stdout)["gpu_bytes"] <= 24e9 < estimate["gpu_bytes"]
    assert re.search(r"80 GB: use \d GPUs and add .*--shard-parameters", run(*check, "--lora-rank", 0).stderr)


def test_plan_gives_the_estimate_and_report_the_tokens():
    answer = run("gputrain", "plan", "--gpus", 0, "--ranks", 2, "--trial-time", "1s", "--", *TRAIN, "--epochs", 30)
    assert "on each GPU, with 2 GPUs" in answer.stderr and "total time" in answer.stdout
    on_ranks(1, "run", *TRAIN, "--max-steps", 3)
    run("gputrain", "report", "run")
    assert "tokens_per_second" in Path("report.html").read_text()
