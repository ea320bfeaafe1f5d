"""Small models and a quiet Trainer for the tests of single features."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


class Net(L.LightningModule):
    def __init__(self, net=None, optimizer=torch.optim.Adam, **options):
        super().__init__()
        self.net = net or nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 3))
        self.make_optimizer = lambda parameters: optimizer(parameters, **{"lr": 0.01} | options)

    def loss(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def dataset(seed, size=64, shape=(8,)):
    rng = torch.Generator().manual_seed(seed)
    inputs = torch.randn(size, *shape, generator=rng)
    return TensorDataset(inputs, (inputs.flatten(1)[:, :3] + torch.randn(size, 3, generator=rng)).argmax(1))


def loaders(shape=(8,), shuffle=True):
    return DataLoader(dataset(0, shape=shape), 16, shuffle=shuffle), DataLoader(dataset(1, shape=shape), 16)


def fit(*callbacks, model=Net, data=None, seed=0, ckpt_path=None, **options):
    """Fit a fresh `model()` for 40 steps, and return the Trainer."""
    L.seed_everything(seed, verbose=False)
    trainer = L.Trainer(callbacks=list(callbacks), **QUIET | {"max_epochs": 10} | options)
    trainer.fit(model(), *(data or loaders()), ckpt_path=ckpt_path)
    return trainer


def same_weights(first, second):
    pairs = zip(*(trainer.lightning_module.state_dict().values() for trainer in (first, second)), strict=True)
    return all(torch.equal(a, b) for a, b in pairs)
