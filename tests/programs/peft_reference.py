"""What transformers and PEFT compute, in fp32, with each example by itself.

It reads a list of jobs as JSON, and prints the list of their answers. An example is a pair of tokens and flags.
"""

import json
import sys

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer


def load(model, adapter=None):
    network, report = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return PeftModel.from_pretrained(network, adapter, is_trainable=True).eval() if adapter else network


def mean_loss(network, examples, logits=None):
    """Leaves the gradients too, if they are enabled."""
    count, total = sum(sum(trained[1:]) for _, trained in examples), 0
    for tokens, trained in examples:
        ids = torch.tensor([tokens])
        labels = ids.masked_fill(~torch.tensor([trained], dtype=torch.bool), -100)
        output = network(input_ids=ids, labels=labels, num_items_in_batch=count, use_cache=False)
        if torch.is_grad_enabled():
            output.loss.backward()
        if logits is not None:  # gputrain stops where nothing more is predicted
            logits.append(output.logits[0, : max(n for n, flag in enumerate(trained) if flag)].detach())
        total += output.loss.item()
    return total


def gradients(examples, output, **model):
    network, logits = load(**model), []
    results = {"loss": torch.tensor(mean_loss(network, examples, logits)), "logits": torch.cat(logits)}
    for name, parameter in network.named_parameters():
        if parameter.grad is not None:
            results[name.removeprefix("base_model.model.").replace(".default", "")] = parameter.grad
    save_file(results, output)


def loss(examples, **model):
    network = load(**model)
    with torch.no_grad():
        return mean_loss(network, examples)


def curve(steps, lr, **model):
    network, losses = load(**model), []
    optimizer = torch.optim.AdamW([parameter for parameter in network.parameters() if parameter.requires_grad], lr)
    for examples in steps:
        optimizer.zero_grad()
        losses.append(mean_loss(network, examples))
        optimizer.step()
    return losses


def new_adapter(model, output, **settings):
    torch.manual_seed(0)
    get_peft_model(load(model), LoraConfig(task_type="CAUSAL_LM", **settings)).save_pretrained(output)


def save(model, output):
    load(model).save_pretrained(output, max_shard_size="40KB")


def render(folder):
    return AutoTokenizer.from_pretrained(folder).apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)


print(json.dumps([globals()[job.pop("job")](**job) for job in json.load(sys.stdin)]))
