"""Models, data and fits for the tests on several ranks."""

import small
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from processes import Reseed
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, DistributedSampler

from lightning_hypertune.fsdp import FSDP2Strategy

STRATEGIES = ["ddp", "fsdp"]


def rank():
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0


def ranks():
    return torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1


class Net(small.Net):
    """No layer's rows divide evenly, one leaves a rank without rows, and one has its units on axis 1."""

    def __init__(self, dropout=0.2, width=33):
        layers = [nn.Linear(8, width), nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, width)]
        layers += [nn.Unflatten(1, (width, 1)), nn.ConvTranspose1d(width, 5, 1), nn.Flatten(), nn.Tanh()]
        super().__init__(nn.Sequential(*layers, Gate(5), nn.Linear(5, 3)), torch.optim.AdamW, lr=0.003)

    def in_side_pass(self):
        return "log" in vars(self)


class Gate(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.score = nn.Linear(width, 1)

    def forward(self, inputs):
        return inputs * self.score(inputs).sigmoid()


def loaders():
    """Four steps an epoch, whose joined batches are the same on any number of ranks."""
    train = small.dataset(0)
    sampler = DistributedSampler(train, ranks(), rank(), shuffle=False)
    return DataLoader(train, 16 // ranks(), sampler=sampler), DataLoader(small.dataset(1, 16), 16 // ranks())


def fit(strategy, *callbacks, folder=None, **options):
    """Fit for 20 steps. With `folder`, each epoch leaves a checkpoint."""
    if folder:
        callbacks += (ModelCheckpoint(folder, "{epoch}", save_top_k=-1),)
    # The middle layer is gathered on its own, so that collectives come in the midst of each pass.
    named = {
        "fsdp": FSDP2Strategy(least_block=1000),
        "shards": FSDP2Strategy(save_distributed_checkpoint=True),
    }
    defaults = {"model": Net, "data": loaders(), "max_epochs": 5, "enable_checkpointing": bool(folder)}
    defaults |= {"strategy": named.get(strategy, strategy), "devices": ranks()}
    return small.fit(*callbacks, Reseed(), **defaults | options)


def whole(value):
    """All ranks must call it."""
    return tree_map_only(DTensor, DTensor.full_tensor, value)


def weights(trainer):
    return whole(dict(trainer.lightning_module.state_dict()))


def assert_equal(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)
