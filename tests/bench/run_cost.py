"""What gputrain.Run costs, beside the same loop written by hand. As a script, it is a rank that times both."""

import json
import statistics
import sys
import time

# Name: the model, the images' side, the batch, the steps of one turn, and whether each image is augmented.
LOOPS = {
    "`mlp`, batch 128": ("mlp", 28, 128, 10, False),
    "`cnn`, batch 128": ("cnn", 28, 128, 2, False),
    "`cnn`, batch 128, random crop and flip": ("cnn", 28, 128, 2, True),
}


def run_cost(sides, models):
    from harness import run
    from measuring import KEEP_MEMORY, Figures, row, table

    counts = sorted({1, sides.ranks})
    table("Extra time under `Run`, %", *(f"{ranks} rank{'s' * (ranks > 1)}" for ranks in counts))

    def extra(loop, ranks):
        command = sides.launcher(sys.executable, __file__, json.dumps(loop), ranks=ranks)
        return float(run(*command, env=KEEP_MEMORY, timeout=1200).stdout)

    for name, loop in LOOPS.items():
        if loop[0] in models:
            figures = [Figures([extra(loop, ranks) for _ in range(sides.repeats)]) for ranks in counts]
            row(name, *(f"{each.median:.1f} ({each.values[0]:.1f} to {each.values[-1]:.1f})" for each in figures))


def time_both(name, side, batch, steps, is_augmented):
    """The two loops take turns in one process, `steps` steps at a time, so that a change of pace hits both."""
    import gputrain
    import torch
    from networks import network
    from torch.utils import data
    from torchvision import transforms

    turns, warm_up = 50, 5
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    images, labels = torch.randn(1024, 1, side, side), torch.randint(10, (1024,))
    augment = transforms.Compose([transforms.RandomCrop(side, 4), transforms.RandomHorizontalFlip()])

    class Images(data.Dataset):
        def __len__(self):
            return batch * steps * (turns + warm_up)

        def __getitem__(self, index):
            return augment(images[index % 1024]) if is_augmented else images[index % 1024], labels[index % 1024]

    ours, theirs = (network(name).to(device) for _ in range(2))
    optimizers = [torch.optim.Adam(each.parameters(), fused=True) for each in (ours, theirs)]
    run = gputrain.Run(ours, optimizers[0])
    sampler = data.DistributedSampler(Images(), run.world_size, run.rank)
    if run.world_size > 1:
        theirs = torch.nn.parallel.DistributedDataParallel(theirs)
    plain_backward = torch.autograd.backward

    def seconds(model, optimizer, batches, is_by_hand):
        began = time.perf_counter()
        for _ in range(steps):
            x, y = next(batches)
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(x.to(device)), y.to(device))
            plain_backward(loss) if is_by_hand else loss.backward()
            optimizer.step()
        loss.item()
        return time.perf_counter() - began

    under_run = iter(run.batches(data.DataLoader(Images(), batch, shuffle=True)))
    by_hand = iter(data.DataLoader(Images(), batch // run.world_size, sampler=sampler))
    ratios = [
        seconds(ours, optimizers[0], under_run, False) / seconds(theirs, optimizers[1], by_hand, True)
        for _ in range(turns + warm_up)
    ]
    if run.is_main:
        print(100 * (statistics.median(ratios[warm_up:]) - 1))


if __name__ == "__main__":
    time_both(*json.loads(sys.argv[1]))
