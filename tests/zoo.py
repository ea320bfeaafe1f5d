"""LightningModules in the styles of public code, with tiny generated data. None knows of this library."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import lightning.pytorch as L
import numpy as np
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from lightning.pytorch.demos.lstm import LightningLSTM
from lightning.pytorch.demos.transformer import LightningTransformer
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset
from torchmetrics import Accuracy, MeanMetric, MeanSquaredError, MetricCollection

VOCAB, CLASSES = 16, 3
BATCH, TRAIN, VAL = 8, 96, 32  # Twelve training batches an epoch.


def features(count, *shape):
    """Inputs with noisy labels, so that there is something to learn and something to overfit."""
    x = torch.randn(count, *shape)
    return x, (x.flatten(1)[:, :CLASSES] + 0.7 * torch.randn(count, CLASSES)).argmax(1)


def tokens(count, length=6):
    """Sequences that mostly count upwards."""
    return (torch.randint(VOCAB, (count, 1)) + torch.randint(1, 3, (count, length)).cumsum(1)) % VOCAB


def loaders(make, **options):
    """The arguments of `Trainer.fit`, given a function from a size to a dataset."""
    return {
        "train_dataloaders": DataLoader(make(TRAIN), BATCH, shuffle=True, **options),
        "val_dataloaders": DataLoader(make(VAL), BATCH, **options),
    }


def vectors():
    return loaders(lambda count: TensorDataset(*features(count, 10)))


def pictures():
    return loaders(lambda count: TensorDataset(*features(count, 1, 8, 8)))


def sentences():
    def make(count):
        mask = torch.tensor([1, 1, 1, 1, 1, 0])
        return [
            {"input_ids": row, "attention_mask": mask | (row[0] % 2), "labels": row[0] % CLASSES}
            for row in tokens(count)
        ]

    return loaders(make)


class Tutorial(L.LightningModule):
    """The first module anyone writes: it logs its validation loss and returns nothing."""

    def __init__(self, lr=0.01):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(
            nn.Flatten(),
            nn.Linear(64, 24),
            nn.BatchNorm1d(24),
            nn.ReLU(),
            nn.Dropout(0.3),
            nn.Linear(24, CLASSES),
        )

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = F.cross_entropy(self(x), y)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        x, y = batch
        logits = self(x)
        self.log("val_acc", (logits.argmax(1) == y).float().mean())
        self.log("val_loss", F.cross_entropy(logits, y))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=self.hparams.lr)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Template(L.LightningModule):
    """The Hydra-template style: a criterion module, and metric objects that are logged as the loss."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 6, 3), nn.BatchNorm2d(6), nn.ReLU(inplace=True), nn.Dropout2d(0.2), nn.MaxPool2d(2)
        )
        self.head = nn.Sequential(nn.Flatten(), nn.Dropout(0.4), nn.Linear(54, CLASSES))
        self.criterion = nn.CrossEntropyLoss(label_smoothing=0.1)
        self.train_loss, self.val_loss = MeanMetric(), MeanMetric()
        self.train_acc = Accuracy("multiclass", num_classes=CLASSES)
        self.val_acc = self.train_acc.clone()

    def model_step(self, batch):
        logits = self.head(self.features(batch[0]))
        return self.criterion(logits, batch[1]), logits.argmax(1)

    def training_step(self, batch, batch_idx):
        loss, predictions = self.model_step(batch)
        self.train_loss(loss)
        self.train_acc(predictions, batch[1])
        self.log_dict(
            {"train/loss": self.train_loss, "train/acc": self.train_acc}, on_step=False, on_epoch=True
        )
        return loss

    def validation_step(self, batch, batch_idx):
        loss, predictions = self.model_step(batch)
        self.val_loss(loss)
        self.val_acc(predictions, batch[1])
        self.log("val/loss", self.val_loss)
        self.log("val/acc", self.val_acc)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.7, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val/loss"}}


class Flipped(Dataset):
    """Images alone, augmented from the global generators of Python and NumPy."""

    def __init__(self, count):
        self.images = torch.randn(count, 1, 8, 8).cumsum(-1) / 3

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index] * np.random.uniform(0.9, 1.1)
        return image.flip(-1) if random.random() < 0.5 else image


class Autoencoder(pl.LightningModule):
    """Single-tensor batches, transposed convolutions and a list of outputs."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(1, 4, 4, 2, 1), nn.GroupNorm(2, 4), nn.GELU(), nn.Dropout(0.2))
        self.decoder = nn.Sequential(
            nn.ConvTranspose2d(4, 6, 4, 2, 1, groups=2), nn.InstanceNorm2d(6, affine=True), nn.Conv2d(6, 1, 1)
        )
        self.outputs = []

    def training_step(self, images, batch_idx):
        noisy = images + 0.1 * torch.randn_like(images)
        return {"loss": F.mse_loss(self.decoder(self.encoder(noisy)), images)}

    def validation_step(self, images, batch_idx):
        self.outputs.append(F.mse_loss(self.decoder(self.encoder(images)), images))
        return {"val_loss": self.outputs[-1]}

    def on_validation_epoch_end(self):
        self.log("reconstruction", torch.stack(self.outputs).mean())
        self.outputs.clear()

    def configure_optimizers(self):
        return torch.optim.RMSprop(self.parameters(), lr=3e-3)


class WordModel(L.LightningModule):
    """Truncated backpropagation: the hidden state is carried on, and validation has another batch size."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCAB, 12)
        self.lstm = nn.LSTM(12, 12, num_layers=2, dropout=0.25, batch_first=True)
        self.drop = nn.Dropout(0.3)
        self.decoder = nn.Linear(12, VOCAB)
        self.decoder.weight = self.embedding.weight
        self.hidden = None

    def on_train_epoch_start(self):
        self.hidden = None

    def on_validation_epoch_start(self):
        self.hidden = None

    def loss(self, text):
        output, hidden = self.lstm(self.embedding(text[:, :-1]), self.hidden)
        self.hidden = tuple(state.detach() for state in hidden)
        return F.cross_entropy(self.decoder(self.drop(output)).transpose(1, 2), text[:, 1:])

    def training_step(self, text, batch_idx):
        return self.loss(text)

    def validation_step(self, text, batch_idx):
        loss = self.loss(text)
        self.log_dict({"valid_ppl": loss.exp(), "valid_loss": loss})

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=1.0, weight_decay=1e-4)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 2, gamma=0.5)]


def running_text():
    return {
        "train_dataloaders": DataLoader(tokens(TRAIN), BATCH),
        "val_dataloaders": DataLoader(tokens(VAL), 4),
    }


@dataclass
class Utterances:
    words: torch.Tensor
    lengths: torch.Tensor
    intent: torch.Tensor


def collate_utterances(rows):
    words = torch.stack(rows)
    return Utterances(words, 3 + words[:, 1] % 4, words[:, 0] % CLASSES)


class Meter:
    def __init__(self):
        self.total, self.count = 0.0, 0

    def update(self, value):
        self.total += value
        self.count += 1


class IntentGRU(pl.LightningModule):
    """Dataclass batches, packed sequences, frozen word vectors and a home-made meter."""

    def __init__(self):
        super().__init__()
        self.vectors = nn.Embedding.from_pretrained(torch.randn(VOCAB, 8), freeze=True)
        self.gru = nn.GRU(8, 6, num_layers=2, dropout=0.2, bidirectional=True, batch_first=True)
        self.out = nn.Linear(6, CLASSES)
        self.meter = Meter()

    def loss(self, batch):
        packed = nn.utils.rnn.pack_padded_sequence(
            self.vectors(batch.words), batch.lengths.cpu(), batch_first=True, enforce_sorted=False
        )
        return F.nll_loss(self.out(self.gru(packed)[1][-2:].sum(0)).log_softmax(1), batch.intent)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.meter.update(loss.item())
        self.log("running_loss", self.meter.total / self.meter.count)
        return loss

    def validation_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], lr=0.01, weight_decay=1e-4)


class PatchTransformer(L.LightningModule):
    """A vision transformer with bare Parameters, attention pooling and two validation loaders."""

    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(1, 8, 4, 4)
        self.position = nn.Parameter(0.1 * torch.randn(1, 4, 8))
        self.query = nn.Parameter(torch.randn(1, 1, 8))
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.15, batch_first=True)
        self.pool = nn.MultiheadAttention(8, 2, dropout=0.2, batch_first=True)
        self.head = nn.Sequential(nn.RMSNorm(8), nn.Linear(8, CLASSES))

    def forward(self, x):
        x = self.block(self.patches(x).flatten(2).mT + self.position)
        return self.head(self.pool(self.query.expand(len(x), -1, -1), x, x)[0][:, 0])

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1], label_smoothing=0.05)

    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        matrices = [p for p in self.parameters() if p.ndim > 1]
        rest = [p for p in self.parameters() if p.ndim <= 1]
        optimizer = torch.optim.AdamW(
            [{"params": matrices}, {"params": rest, "weight_decay": 0.0}], weight_decay=0.05
        )
        scheduler = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, 0.01, total_steps=self.trainer.estimated_stepping_batches
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def two_validation_sets():
    data = pictures()
    return data | {"val_dataloaders": [data["val_dataloaders"], pictures()["val_dataloaders"]]}


def tiny_bert():
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = BertConfig(vocab_size=VOCAB, num_labels=CLASSES, initializer_range=0.2, **sizes)
    return BertForSequenceClassification(config)


class Glue(pl.LightningModule):
    """Hugging Face fine-tuning: dict batches, a no-decay group, warm-up, and a loss that is only returned."""

    def __init__(self):
        super().__init__()
        self.model = tiny_bert()
        self.predictions = []

    def training_step(self, batch, batch_idx):
        return self.model(**batch)[0]

    def validation_step(self, batch, batch_idx):
        loss, logits = self.model(**batch)[:2]
        self.predictions.extend((logits.argmax(1) == batch["labels"]).cpu().numpy())
        return {"loss": loss, "logits": logits}

    def on_validation_epoch_end(self):
        self.log("accuracy", float(np.mean(self.predictions)))
        self.predictions = []

    def configure_optimizers(self):
        from transformers import get_linear_schedule_with_warmup

        groups = [{"params": [], "weight_decay": 0.01}, {"params": [], "weight_decay": 0.0}]
        for name, parameter in self.named_parameters():
            groups["bias" in name or "LayerNorm" in name]["params"].append(parameter)
        optimizer = torch.optim.AdamW(groups, lr=0.01)
        scheduler = get_linear_schedule_with_warmup(optimizer, 5, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Stream(IterableDataset):
    """Text of unknown length. Like many real streams it keeps its position on itself."""

    def __init__(self, count):
        self.rows = tokens(count)
        self.position = 0

    def __iter__(self):
        self.position = 0
        while self.position < len(self.rows):
            self.position += 1
            yield {"input_ids": self.rows[self.position - 1]}


class Streams(L.LightningDataModule):
    def setup(self, stage):
        self.train_set, self.val_set = Stream(TRAIN), Stream(VAL)

    def train_dataloader(self):
        return DataLoader(self.train_set, BATCH)

    def val_dataloader(self):
        return DataLoader(self.val_set, BATCH)


class Pretrainer(L.LightningModule):
    """GPT-2, with its tied head and its own activation checkpointing, on iterable datasets."""

    def __init__(self):
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        sizes = {"n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2, "initializer_range": 0.2}
        self.gpt = GPT2LMHeadModel(GPT2Config(vocab_size=VOCAB, bos_token_id=0, eos_token_id=0, **sizes))
        self.gpt.gradient_checkpointing_enable({"use_reentrant": False})
        self.register_buffer("tokens_seen", torch.tensor(0))

    def training_step(self, batch, batch_idx):
        self.tokens_seen += batch["input_ids"].numel()
        self.log("tokens", self.tokens_seen.float())
        return self.gpt(**batch, labels=batch["input_ids"]).loss

    def validation_step(self, batch, batch_idx):
        self.log("eval_loss", self.gpt(**batch, labels=batch["input_ids"]).loss)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01, betas=(0.9, 0.95), weight_decay=0.1)


class Lora(L.LightningModule):
    """A PEFT adapter on a frozen encoder, with a step that consumes its batch."""

    def __init__(self):
        from peft import LoraConfig, get_peft_model

        super().__init__()
        config = LoraConfig(task_type="SEQ_CLS", r=2, lora_dropout=0.1, target_modules=["value"])
        self.model = get_peft_model(tiny_bert(), config)

    def step(self, batch, stage):
        labels = batch.pop("labels")
        loss = F.cross_entropy(self.model(**batch).logits, labels)
        self.log(f"{stage}_loss", loss, batch_size=len(labels))
        return loss

    def training_step(self, batch, batch_idx):
        return self.step(batch, "train")

    def validation_step(self, batch, batch_idx):
        self.step(batch, "val")

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


class TwoLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LazyLinear(16), nn.LazyLinear(1)

    def forward(self, x):
        x = F.dropout(x, 0.1, self.training)
        x = F.dropout(self.first(x).relu(), p=0.3, training=self.training)
        return self.second(x).squeeze(1)


class Regressor(L.LightningModule):
    """Lazy layers, functional dropout, its own loaders, a MetricCollection and two decayed groups."""

    def __init__(self):
        super().__init__()
        self.body = TwoLayers()
        self.log_scale = nn.Parameter(torch.zeros(()))
        self.scores = MetricCollection({"mse": MeanSquaredError(), "rmse": MeanSquaredError(squared=False)})

    def table(self, count):
        x = torch.randn(count, 10)
        return TensorDataset(x, x[:, 0] + 0.5 * torch.randn(count))

    def train_dataloader(self):
        return DataLoader(self.table(TRAIN), BATCH, shuffle=True, generator=torch.Generator().manual_seed(3))

    def val_dataloader(self):
        return DataLoader(self.table(VAL), BATCH)

    def loss(self, prediction, y):
        return ((prediction - y) / self.log_scale.exp()).square().mean() / 2 + self.log_scale

    def training_step(self, batch, batch_idx):
        return self.loss(self.body(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        prediction = self.body(batch[0])
        self.scores.update(prediction, batch[1])
        self.log("val_loss", self.loss(prediction, batch[1]))

    def on_validation_epoch_end(self):
        self.log_dict(self.scores.compute())
        self.scores.reset()

    def configure_optimizers(self):
        groups = [
            {"params": self.body.first.parameters(), "weight_decay": 1e-3},
            {"params": self.body.second.parameters(), "weight_decay": 1e-4, "lr": 3e-3},
            {"params": [self.log_scale]},
        ]
        return torch.optim.Adam(groups, lr=0.01)


class Manual(pl.LightningModule):
    """Manual optimization: the step clips, steps the optimizer and the scheduler, and returns nothing."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.net = nn.Sequential(nn.Linear(10, 16), nn.LayerNorm(16), nn.Tanh(), nn.Dropout(0.25))
        self.head = nn.utils.parametrizations.weight_norm(nn.Linear(16, CLASSES))

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        loss = F.cross_entropy(self.head(self.net(batch[0])), batch[1])
        self.manual_backward(loss)
        self.clip_gradients(optimizer, gradient_clip_val=1.0, gradient_clip_algorithm="norm")
        optimizer.step()
        self.lr_schedulers().step()
        self.log("loss", loss)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self.head(self.net(batch[0])), batch[1]).item())

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9, nesterov=True)
        return [optimizer], [
            torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 / math.sqrt(1 + n / 10))
        ]


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.drop = nn.Conv1d(4, 4, 3, padding=1), nn.BatchNorm1d(4), nn.Dropout(0.2)

    def forward(self, x):
        return x + F.dropout(self.drop(self.norm(self.conv(x))).relu(), 0.15, self.training)


class Checkpointed(L.LightningModule):
    """Both kinds of activation checkpointing, and noise that is added in a transfer hook."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv1d(1, 4, 1)
        self.reentrant, self.modern = Residual(), Residual()
        self.head = nn.Linear(40, CLASSES)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        if self.trainer.training:
            batch[0] += 0.1 * torch.randn_like(batch[0])
        return batch

    def loss(self, x, y):
        x = self.stem(x[:, None])
        x = checkpoint(self.reentrant, x, use_reentrant=True) if x.requires_grad else self.reentrant(x)
        x = checkpoint(self.modern, x, use_reentrant=False)
        return F.cross_entropy(self.head(x.flatten(1)), y)

    def training_step(self, batch, batch_idx):
        return self.loss(*batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(*batch))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)]


def demo_text():
    """Loaders for Lightning's demos, which download a corpus unless its file is in the working folder."""
    Path("data").mkdir(exist_ok=True)
    Path("data/wikitext-2.txt").write_text("a few words\n")

    def loader(count):
        text = tokens(count, length=4)
        return DataLoader(TensorDataset(text[:, :-1], text[:, 1:]), batch_size=2)

    return {"train_dataloaders": loader(24), "val_dataloaders": loader(8)}


@dataclass(frozen=True)
class Case:
    module: Callable[[], nn.Module]
    data: Callable[[], dict]  # Returns the arguments of `Trainer.fit`.
    knobs: set[str]
    trainer: dict = field(default_factory=dict)


def dropouts(prefix, *paths):
    return {f"dropout/{prefix}{path}" for path in paths}


DECAY, BOTH = {"weight_decay"}, {"weight_decay", "label_smoothing"}
ENCODER_LAYER = ("self_attn", "dropout", "dropout1", "dropout2")
DECODER_LAYER = (*ENCODER_LAYER, "multihead_attn", "dropout3")
BERT = (
    "dropout",
    "bert.embeddings.dropout",
    *(f"bert.encoder.layer.0.{part}.dropout" for part in ("attention.self", "attention.output", "output")),
)
GPT2 = ("drop", "h.0.attn.attn_dropout", "h.0.attn.resid_dropout", "h.0.mlp.dropout")
ADAPTER = "bert.encoder.layer.0.attention.self.value.lora_dropout.default"

ZOO = {
    "tutorial": Case(Tutorial, pictures, BOTH | dropouts("net.", 4)),
    "template": Case(Template, pictures, BOTH | dropouts("", "features.3", "head.1")),
    "autoencoder": Case(Autoencoder, lambda: loaders(Flipped), DECAY | dropouts("encoder.", 3)),
    "word_model": Case(
        WordModel, running_text, BOTH | dropouts("", "lstm", "drop"), {"gradient_clip_val": 0.5}
    ),
    "intent_gru": Case(
        IntentGRU, lambda: loaders(tokens, collate_fn=collate_utterances), DECAY | dropouts("", "gru")
    ),
    "patch_transformer": Case(
        PatchTransformer,
        two_validation_sets,
        BOTH | dropouts("block.", *ENCODER_LAYER) | dropouts("", "pool"),
    ),
    "glue": Case(Glue, sentences, BOTH | dropouts("model.", *BERT)),
    "pretrainer": Case(
        Pretrainer, lambda: {"datamodule": Streams()}, BOTH | dropouts("gpt.transformer.", *GPT2)
    ),
    "lora": Case(Lora, sentences, BOTH | dropouts("model.base_model.model.", *BERT, ADAPTER)),
    "regressor": Case(Regressor, dict, {"weight_decay/0", "weight_decay/1"} | dropouts("body:", 0, 1)),
    "manual": Case(Manual, vectors, BOTH | dropouts("net.", 3)),
    "checkpointed": Case(
        Checkpointed, vectors, BOTH | dropouts("reentrant", ".drop", ":0") | dropouts("modern", ".drop", ":0")
    ),
    "demo_lstm": Case(
        lambda: LightningLSTM(VOCAB),
        demo_text,
        DECAY | dropouts("model.", "drop", "rnn"),
        {"gradient_clip_val": 0.25},
    ),
    "demo_transformer": Case(
        lambda: LightningTransformer(VOCAB),
        demo_text,
        DECAY.union(
            dropouts("model.", "pos_encoder.dropout"),
            *(dropouts(f"model.transformer.encoder.layers.{n}.", *ENCODER_LAYER) for n in (0, 1)),
            *(dropouts(f"model.transformer.decoder.layers.{n}.", *DECODER_LAYER) for n in (0, 1)),
        ),
    ),
}


@dataclass(frozen=True)
class Feature:
    """A way to run the tutorial module."""

    trainer: dict = field(default_factory=dict)
    callbacks: Callable[[], list] = list
    wrap: Callable = lambda model: model
    before_fit: Callable = lambda trainer, model, data: None
    tuner: dict = field(default_factory=dict)  # Arguments for the callback under test.


class Unlogged(Tutorial):
    """Lightning's `self.log` cannot be traced inside a compiled step, with or without any callback."""

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    validation_step = training_step


def compile_module(_):
    torch.compiler.reset()
    return torch.compile(Unlogged(), backend="aot_eager")


def compile_forward(model):
    torch.compiler.reset()
    model.forward = torch.compile(model.forward, backend="aot_eager")
    return model


def find_learning_rate(trainer, model, data):
    L.tuner.Tuner(trainer).lr_find(model, **data, min_lr=1e-3, max_lr=0.1, num_training=25)


def moving_average():
    return L.callbacks.WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.9))


FEATURES = {
    "accumulation": Feature({"accumulate_grad_batches": 5, "max_epochs": 16}),
    "clipping": Feature({"gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"}),
    "bf16_mixed": Feature({"precision": "bf16-mixed"}),
    "bf16_true": Feature({"precision": "bf16-true"}),
    "compiled_module": Feature(wrap=compile_module),
    "compiled_forward": Feature(wrap=compile_forward),
    "swa": Feature(
        {"max_epochs": 6}, lambda: [L.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=3)]
    ),
    "ema": Feature(callbacks=lambda: [moving_average()]),
    "early_stopping": Feature(
        {"max_epochs": -1}, lambda: [L.callbacks.EarlyStopping("val_loss", patience=4)]
    ),
    "lr_finder": Feature(before_fit=find_learning_rate),
    "no_sanity_steps": Feature({"num_sanity_val_steps": 0}),
    "two_sanity_steps": Feature({"num_sanity_val_steps": 2}),
    "max_steps": Feature(
        {"max_steps": 20, "max_epochs": -1}, lambda: [L.callbacks.ModelCheckpoint(save_top_k=-1)]
    ),
    "rare_validation": Feature({"check_val_every_n_epoch": 2}),
    "mid_epoch_validation": Feature({"val_check_interval": 5}),
    "augment": Feature(tuner={"augment": "image"}),
}


def prepare(case, make_callbacks, feature=None, **options):
    """Return a trainer, a model and `fit`'s arguments, from one seed. Files go to the working folder.

    `make_callbacks` is given the Lightning package that the module is written for.
    """
    feature = feature or Feature()
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    model, data = case.module(), case.data()
    package = pl if isinstance(model, pl.LightningModule) else L
    callbacks = [*feature.callbacks(), *make_callbacks(package)]
    defaults = {
        "accelerator": "cpu",
        "max_epochs": 4,
        "logger": package.loggers.CSVLogger("."),
        "log_every_n_steps": 1,
        "enable_checkpointing": any(isinstance(c, package.callbacks.ModelCheckpoint) for c in callbacks),
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = package.Trainer(callbacks=callbacks, **defaults | case.trainer | feature.trainer | options)
    model = feature.wrap(model)
    feature.before_fit(trainer, model, data)
    return trainer, model, data
