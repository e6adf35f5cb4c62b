"""gputrain.Run: its place among the commands, and what it does about a script's mistakes."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
from harness import ROOT, metrics, run, started, status, wait_until

EXAMPLE = ROOT / "apps/examples/train.py"
HEAD = """
import os, signal, sys, gputrain, torch
from torch.utils.data import DataLoader, TensorDataset, random_split
def stop(): os.kill(os.getpid(), signal.SIGUSR1)
torch.manual_seed(0)
model, inputs = torch.nn.Linear(2, 1), torch.randn(40, 2)
loader = DataLoader(inputs, 4, shuffle=True)
def learn(x, optimizer=None):
    model.zero_grad()
    (loss := model(x).square().mean()).backward()
    optimizer.step() if optimizer else model.weight.data.sub_(model.weight.grad, alpha=0.1)
    return loss
"""


def script(body, ranks=1, code=0, options=(), **others):
    Path("train.py").write_text(HEAD + body)
    command = ["gputrain", "run", "--ranks", ranks, "--run-dir", "run", *options, "--", "python", "train.py"]
    return run(*command, code=code, **others)


def findings(*command, code):
    found = json.loads(run("gputrain", "doctor", "--json", *command, code=code).stdout)
    return {finding["check"]: finding for finding in found}


@pytest.mark.slow
def test_the_example_stops_goes_through_a_mirror_and_ends_as_it_does_without_the_launcher():
    def command(run_dir, epochs):
        options = ["--run-dir", run_dir, "--mirror", "far", "--cpus-per-task", 1, "--accept-changes"]
        return ["gputrain", "run", *options, "--", "python", EXAMPLE, "--epochs", epochs]

    with started(*command("run", 10**6)) as first:
        wait_until(lambda: status("run").get("checkpoint_step"))
        run("gputrain", "stop", "run")
        assert first.wait(120) == 75
    assert status("run")["step"] == status("run")["checkpoint_step"] and status("run")["total_steps"] == 32 * 10**6
    epochs = status("run")["step"] // 32 + 2
    run(*command("elsewhere", epochs))
    assert [line["step"] for line in metrics("elsewhere")] == list(range(32, 32 * epochs + 1, 32))
    assert status("elsewhere").items() >= {"state": "finished", "step": 32 * epochs}.items()
    alone = run("python", EXAMPLE, "--epochs", epochs, env={"PYTHONPATH": ROOT / "lib/python", "OMP_NUM_THREADS": 1})
    assert alone.stderr.count("gputrain: ") == 1 and "without checkpoints" in alone.stderr
    saved = torch.load(sorted(Path("elsewhere/checkpoints").iterdir())[-1] / "model.pt")
    for name, weights in torch.load("model.pt").items():
        assert weights.equal(saved[name]) and weights.equal(torch.load("elsewhere/model.pt")[name])
    run("gputrain", "report", "elsewhere")


def test_a_resume_far_into_an_epoch_loads_no_earlier_sample_and_gives_the_true_index():
    body = """
class Counting(torch.utils.data.Dataset):
    loaded = 0
    def __len__(self): return 3000
    def __getitem__(self, index):
        self.loaded += 1
        return index
run, dataset = gputrain.Run(model), Counting()
for number, batch in enumerate(run.batches(DataLoader(dataset, 2))):
    if number == 0: print("first", batch.tolist(), run.index, run.step, dataset.loaded)
    if run.step == 999: stop()
"""
    assert "first [0, 1] 0 0 2" in script(body, code=75).stdout
    assert "first [2000, 2001] 1000 1000 2" in script(body).stdout
    assert "first" not in script(body).stdout


@pytest.mark.long
def test_loops_without_epochs_in_stages_and_with_a_break_resume_exactly():
    body = """
run = gputrain.Run(model)
def step(x):
    learn(x + torch.randn(()))
    if str(run.step) in os.environ["STOPS"].split(): stop()
for epoch in run.epochs(1, 3):
    assert epoch in (1, 2) and len(run.batches(loader)) == 10 and run.batches(loader).dataset is inputs
    for x in run.batches(loader):
        step(x)
        if run.index == 2: break
    for x in run.batches([inputs[:2], inputs[2:4]]): step(x)
while run.step < 35:
    for x in run.batches(loader): step(x)
print(run.step, model.weight.tolist())
"""
    calm = script(body, env={"STOPS": ""}).stdout
    Path("run").rename("calm")
    for _ in range(3):
        script(body, env={"STOPS": "3 19 24"}, code=75)
    assert script(body, env={"STOPS": ""}).stdout == calm and calm.startswith("40 ")


def test_a_sum_over_the_ranks_counts_each_sample_once_though_the_last_batch_leaves_a_rank_idle():
    body = """
run, total = gputrain.Run(model), 0
for x in run.batches(DataLoader(torch.arange(10.0), 4)): total += run.sum(x.sum())
print("total", total)
"""
    assert "total 45.0" in script(body, ranks=2).stdout


def test_a_loss_that_is_not_finite_fails_the_run_for_good():
    body = "run = gputrain.Run(model)\nfor x in run.batches(loader): run.log(loss=learn(x) / (2 - run.step))"
    assert script(body, code=1, options=["--max-restarts", 2]).stderr.count("gputrain: the loss is inf at step 3") == 1
    assert status("run")["state"] == "failed" and status("run")["attempt"] == 1 and metrics("run")[-1]["loss"] is None


@pytest.mark.long
def test_other_data_and_other_objects_are_refused_until_the_change_is_accepted():
    body = """
torch.manual_seed(int(os.environ["SEED"]))
run = gputrain.Run(model, **({"other": torch.nn.Linear(1, 1)} if "OTHER" in os.environ else {}))
for x in run.batches(DataLoader(random_split(inputs, [30, 10])[0], 4)):
    if run.step == 2: stop()
"""
    script(body, env={"SEED": 1}, code=75)
    assert "call torch.manual_seed" in script(body, env={"SEED": 2}, code=2).stderr
    assert "Run now has model, other" in script(body, env={"SEED": 1, "OTHER": 1}, code=2).stderr
    assert "from step 3" in script(body, env={"SEED": 2, "OTHER": 1}, options=["--accept-changes"]).stderr


@pytest.mark.slow
def test_new_settings_take_effect_only_when_accepted_and_added_groups_resume():
    body = """
sgd = torch.optim.SGD([model.weight], float(os.environ["LR"]))
decay = torch.optim.lr_scheduler.ExponentialLR(sgd, 0.5)
run = gputrain.Run(model, sgd, decay)
for epoch in run.epochs(3):
    if epoch == 1: sgd.add_param_group({"params": [model.bias], "lr": 0.5})
    for x in run.batches(loader):
        learn(x, sgd)
        if run.step in (12, 22): stop()
    if epoch == 0: decay.step()
print([group["lr"] for group in sgd.param_groups])
"""
    script(body, env={"LR": 0.25}, code=75)
    assert "has changed base_lrs, initial_lr, lr, but" in script(body, env={"LR": 0.125}, code=75).stderr
    assert script(body, env={"LR": 0.125}, options=["--accept-changes"]).stdout == "[0.0625, 0.5]\n"


@pytest.mark.long
def test_an_optimizer_that_is_made_later_draws_a_warning_and_the_run_still_stops():
    body = """
sgd = torch.optim.SGD(model.parameters(), 0.1)
run = gputrain.Run(model, sgd)
for epoch in run.epochs(3):
    if epoch == 1: sgd = torch.optim.Adam(model.parameters())
    for x in run.batches(loader):
        learn(x, sgd)
        if run.step == 12: stop()
"""
    assert script(body, code=75).stderr.count("(Adam) that was not given to Run") == 1
    assert status("run")["checkpoint_step"] == 13


@pytest.mark.long
def test_doctor_warns_of_a_running_loss_that_a_scheduler_may_follow():
    body = """
sgd = torch.optim.SGD(model.parameters(), 0.1)
run, total = gputrain.Run(model, sgd, torch.optim.lr_scheduler.ReduceLROnPlateau(sgd)), 0.0
for x in run.batches(loader): total += learn(x, sgd).item()
"""
    Path("train.py").write_text(HEAD + body)
    exact = findings("--", "python", "train.py", code=0)["exact"]
    assert exact["level"] == "warning" and exact["text"].endswith("a resume changes `total`")


@pytest.mark.parametrize(
    "body, code, message",
    [
        (
            "for x in gputrain.Run(model).batches(loader):\n"
            "    model.weight.data -= torch.autograd.grad(model(x).sum(), model.weight)[0]",
            1,
            "weights have drifted apart",
        ),
        pytest.param(
            "torch.seed()\nlist(gputrain.Run(model).batches(DataLoader(random_split(inputs, [30, 10])[0], 4)))",
            2,
            "do not agree on the loader's data",
            marks=pytest.mark.long,
        ),
        pytest.param(
            "list(gputrain.Run(model).batches(DataLoader(inputs, 1)))", 2, "among 2 ranks", marks=pytest.mark.long
        ),
        pytest.param(
            "list(gputrain.Run(model).batches([(inputs, inputs.T)]))", 2, "dimensions [2, 40]", marks=pytest.mark.long
        ),
    ],
    ids=["unreduced", "unseeded split", "small batch", "unequal tensors"],
)
def test_what_would_go_wrong_on_several_ranks_is_an_error(body, code, message):
    assert message in script(body, ranks=2, code=code).stderr


@pytest.mark.slow
def test_a_gan_with_a_sparse_table_a_recomputed_layer_and_a_rare_branch_matches_one_rank():
    body = """
from torch.utils.checkpoint import checkpoint
inputs, maker, critic, rare = inputs.double(), *(torch.nn.Linear(2, 2).double() for _ in range(3))
table = torch.nn.Embedding(3, 2, sparse=True).double()
made = torch.optim.SGD([*maker.parameters(), *table.parameters()], 0.1)
judged = torch.optim.AdamW([*critic.parameters(), *rare.parameters()], 0.1, weight_decay=0.5)
run = gputrain.Run(maker, critic, rare, table, made, judged)
for x in run.batches(DataLoader(inputs, 7, shuffle=True)):
    fake, odd = checkpoint(maker, x + table((x[:, 0] > 0).long()), use_reentrant=True), x[x[:, 0] > 1]
    critic.requires_grad_(True), judged.zero_grad()
    (critic(x).mean() + (rare(odd).sum() / len(x) if len(odd) else 0)).backward()
    critic(fake.detach()).square().mean().backward()
    judged.step(), critic.requires_grad_(False), made.zero_grad()
    critic(fake).square().mean().backward()
    made.step()
if run.is_main: print(torch.cat([each.weight.flatten() for each in (maker, critic, rare, table)]).tolist())
"""
    one = json.loads(script(body).stdout)
    Path("run").rename("one")
    assert json.loads(script(body, ranks=2).stdout) == pytest.approx(one, abs=1e-10)


@pytest.mark.slow
def test_doctor_proves_the_example_exact_and_plan_times_it():
    exact = findings("--ranks", 2, "--", "python", EXAMPLE, code=0)["exact"]
    assert exact["level"] == "ok" and re.search(r"steps \d+ to \d+ give the same bytes", exact["text"])
    assert "320" in run("gputrain", "plan", "--", "python", EXAMPLE).stdout


@pytest.mark.parametrize(
    "in_step, message",
    [
        ("pass", "`decay` was not given to Run"),
        pytest.param("decay.step()", "`decay` was not given to Run", marks=pytest.mark.long),
        pytest.param("done += 1; sgd.param_groups[0]['lr'] = 0.1 / done", "the learning rate", marks=pytest.mark.long),
    ],
    ids=["scheduler by epoch", "scheduler by batch", "counter"],
)
def test_doctor_names_what_a_resume_would_lose(in_step, message):
    decay = "None" if "done" in in_step else "torch.optim.lr_scheduler.StepLR(sgd, 100)"
    body = f"""
sgd, done = torch.optim.SGD(model.parameters(), 0.1), 0
decay = {decay}
run = gputrain.Run(model, sgd)
for epoch in run.epochs(3):
    for x in run.batches(loader):
        learn(x, sgd)
        {in_step}
open("result", "w")
"""
    Path("train.py").write_text(HEAD + body)
    exact = findings("--", "python", "train.py", code=1)["exact"]
    assert exact["level"] == "problem" and message in exact["text"] and not Path("result").exists()


@pytest.mark.slow
def test_every_rank_writes_into_one_checkpoint_which_needs_all_of_them():
    body = """
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard
torch.distributed.init_process_group("gloo")
rank, model = torch.distributed.get_rank(), fully_shard(torch.nn.Linear(4, 4))
with gputrain.checkpoint(1, keep=1, all_ranks=True) as folder:
    dcp.save(model.state_dict(), checkpoint_id=folder)
try:
    with gputrain.checkpoint(2, all_ranks=True) as folder:
        (folder / str(rank)).write_text(str(1 / (1 - rank)))
except (ZeroDivisionError, RuntimeError) as error:
    print(type(error).__name__)
other = fully_shard(torch.nn.Linear(4, 4))
dcp.load(other.state_dict(), checkpoint_id=gputrain.latest_checkpoint())
print("equal", other.weight.full_tensor().equal(model.weight.full_tensor()))
"""
    said = script(body, ranks=2).stdout
    assert said.count("equal True") == 2 and "ZeroDivisionError" in said and "RuntimeError" in said
    assert os.listdir("run/checkpoints") == ["step-00000001"]
    assert len(list(Path("run/checkpoints/step-00000001").glob("*.distcp"))) == 2


@pytest.mark.parametrize("imports", ["gputrain, torch", pytest.param("torch, gputrain", marks=pytest.mark.long)])
def test_cuda_means_this_ranks_gpu_once_cuda_starts(imports):
    """There is no GPU here, so the test makes the calls that PyTorch has queued for CUDA's start."""
    code = f"""import {imports}
torch.cuda.device_count, torch.cuda.set_device = lambda: 4, lambda index: print("chose", index)
[call() for call, _ in torch.cuda._queued_calls if call.__module__.startswith("gputrain")]"""
    env = {"PYTHONPATH": ROOT / "lib/python", "WORLD_SIZE": 4, "LOCAL_RANK": 3}
    assert run("python", "-c", code, env=env).stdout == "chose 3\n"


@pytest.mark.long
def test_a_compiled_model_that_meets_many_shapes_stops_compiling_for_each():
    body = """
graphs = []
compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
for x in gputrain.Run(compiled).batches([inputs[:size] for size in range(2, 30)]): compiled(x).sum().backward()
print(len(graphs), graphs[-1].print_readable(False).count("Sym(") > 0)
"""
    said = script(body)
    assert said.stdout in ("6 True\n", "7 True\n") and said.stderr.count("many shapes") == 1


@pytest.mark.long
def test_a_signal_to_every_process_spares_spawned_workers():
    body = """
if __name__ == "__main__":
    run = gputrain.Run(model)
    for x in run.batches(DataLoader(inputs, 4, num_workers=1, multiprocessing_context="spawn")):
        if run.step == 2: os.system(f"kill -{int(signal.SIGTERM)} -{os.getpgrp()}")
"""
    script(body, code=75)
    assert status("run")["checkpoint_step"] == 3


def test_the_kept_copy_of_numpy_s_state_is_never_stale():
    code = """
import random, numpy
from gputrain._run import generators
ours, dice = generators.on_host()["numpy.random"], random.Random(0)
saved = [ours.state_dict()]
changes = [numpy.random.rand, numpy.random.randn, lambda: ours.seed(1), lambda: ours.load_state_dict(saved[-2:][0])]
for _ in range(2000):
    dice.choice(changes)()
    saved.append(ours.state_dict())
    numpy.testing.assert_equal(saved[-1]["state"]["key"].tobytes(), numpy.random.get_state()[1].tobytes())
    assert (saved[-1]["state"]["pos"], saved[-1]["has_gauss"], saved[-1]["gauss"]) == numpy.random.get_state()[2:]
print(len(saved))
"""
    assert run("python", "-c", code, env={"PYTHONPATH": ROOT / "lib/python"}).stdout == "2001\n"
