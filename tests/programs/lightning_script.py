"""A Lightning script with shuffling, augmentation, dropout, two schedulers and validation. It prints a digest."""

import argparse
import hashlib
import importlib
import itertools
import multiprocessing
import os
import random
import signal
import sys
import time

import gputrain.lightning
import numpy
import torch
from torch.utils.data import DataLoader, Dataset

parser = argparse.ArgumentParser()
parser.add_argument("--package", default="lightning.pytorch")
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--max-steps", type=int, default=-1)
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--dropout", type=float, default=0.5)
parser.add_argument("--validate-every", type=int)
parser.add_argument("--patience", type=int, help="of EarlyStopping, which never sees an improvement")
parser.add_argument("--every", type=float, default=900, help="seconds between saves")
parser.add_argument("--pace", type=float, default=0, help="seconds for each batch, until the file `hurry` exists")
parser.add_argument("--stop-at", type=int, help="the last rank alone is signalled at this step")
parser.add_argument("--signal", default="SIGTERM")
parser.add_argument("--unchanged", action="store_true", help="use Lightning's own checkpoints, and not gputrain's")
parser.add_argument("--stop-always", action="store_true", help="train straight, and again with a stop at every step")
options = parser.parse_args()
pl = importlib.import_module(options.package)
RANKS, HERE = (int(os.environ.get(name, 1)) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))


class Noisy(Dataset):
    def __len__(self):
        return 24 * RANKS

    def __getitem__(self, index):
        return torch.full([4], index / 24) + torch.rand(4) + random.random() + numpy.random.rand(), index % 2


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(4, 8), torch.nn.Dropout(options.dropout), torch.nn.Linear(8, 2)
        )

    def loss(self, batch):
        return torch.nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def training_step(self, batch, index):
        if not os.path.exists("hurry"):
            time.sleep(options.pace)
        is_due = options.stop_at == "always" or self.global_step + 1 == options.stop_at
        if is_due and self.global_rank == RANKS - 1:
            os.kill(os.getpid(), signal.Signals[options.signal])
        loss = self.loss(batch)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, index):
        self.log_dict({"val_loss": self.loss(batch), "val_flat": 1.0}, sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        schedulers = torch.optim.lr_scheduler
        return [optimizer], [
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.99), "interval": "step"},
            {"scheduler": schedulers.ReduceLROnPlateau(optimizer, factor=0.95, patience=0), "monitor": "val_flat"},
        ]


def train(with_gputrain):
    pl.seed_everything(0, workers=True, verbose=False)
    callbacks = [pl.callbacks.EarlyStopping("val_flat", patience=options.patience)] if options.patience else []
    if with_gputrain:
        callbacks.append(gputrain.lightning.GputrainCallback(checkpoint_seconds=options.every))
    elif options.unchanged:
        callbacks.append(pl.callbacks.ModelCheckpoint("own", save_last=True, enable_version_counter=False))
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=HERE,
        num_nodes=RANKS // HERE,
        max_epochs=options.epochs,
        max_steps=options.max_steps,
        accumulate_grad_batches=options.accumulate,
        val_check_interval=options.validate_every,
        log_every_n_steps=1,
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=options.unchanged,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model = Model()
    loaders = DataLoader(Noisy(), 4, shuffle=True, num_workers=options.workers), DataLoader(Noisy(), 24)
    own = "last" if options.unchanged else None
    trainer.fit(model, *loaders, ckpt_path=gputrain.lightning.latest_checkpoint() if with_gputrain else own)
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    if trainer.is_global_zero:
        print(f"ended at step {trainer.global_step} with {hashlib.sha256(weights.tobytes()).hexdigest()}")


def train_in_child(with_gputrain):
    """Each attempt is a new process, but Lightning is imported only once."""
    child = multiprocessing.get_context("fork").Process(target=train, args=[with_gputrain])
    child.start()
    child.join()
    return child.exitcode


if options.stop_always:
    importlib.import_module("torch._dynamo")  # which the first optimizer would import, for seconds
    assert train_in_child(False) == 0
    options.stop_at = "always"
    codes = (train_in_child(True) for _ in range(100))
    print("stops:", len(list(itertools.takewhile(lambda code: code == gputrain.EXIT_STOPPED, codes))))
    sys.exit(train_in_child(True))
train(not options.unchanged)
