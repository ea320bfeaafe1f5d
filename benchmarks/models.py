"""The benchmarks' models that no recipe has."""

import torch
from torch import Tensor, nn

from lightning_hypertune.recipes.supervised import Classifier

_WORD_PIECES = 30_522


class PatchTransformer(Classifier):
    """Reads a 28 x 28 image as four patches, with torch's default dropout and AdamW's default decay."""

    def __init__(self, optimizer: str = "adamw", lr: float = 2e-3, weight_decay: float = 0.01) -> None:
        super().__init__(10, optimizer, lr, weight_decay, "cosine")
        self.embed = nn.Conv2d(1, 64, 14, 14)
        self.places = nn.Parameter(0.02 * torch.randn(4, 64))
        layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(64), enable_nested_tensor=False)
        self.head = nn.Linear(64, 10)

    def forward(self, images: Tensor) -> Tensor:
        patches = self.embed(2 * images - 1).flatten(2).transpose(1, 2)
        return self.head(self.encoder(patches + self.places).mean(1))


class TextCNN(Classifier):
    """Convolutions over word vectors that are learned from scratch (Kim, 2014), with his dropout of 0.5."""

    def __init__(self) -> None:
        super().__init__(2, "adam", 1e-3, 0.0, "constant")
        self.embed = nn.Embedding(_WORD_PIECES, 16)
        nn.init.normal_(self.embed.weight, std=0.1)
        self.input_dropout = nn.Dropout(0.1)
        self.convolutions = nn.ModuleList(nn.Conv1d(16, 32, size) for size in (3, 4, 5))
        self.dropout = nn.Dropout(0.5)
        self.head = nn.Linear(96, 2)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        words = self.input_dropout(self.embed(tokens) * mask[..., None]).transpose(1, 2)
        pooled = torch.cat([convolution(words).amax(2) for convolution in self.convolutions], 1)
        return self.head(self.dropout(pooled.relu()))


def normed(inputs: int, outputs: int, size: int, stride: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            normed(inputs, outputs, 3, stride), nn.ReLU(), normed(outputs, outputs, 3, 1)
        )
        self.shortcut = nn.Identity() if stride == 1 else normed(inputs, outputs, 1, stride)

    def forward(self, features: Tensor) -> Tensor:
        return (self.branch(features) + self.shortcut(features)).relu()


class ResNet(Classifier):
    """Two residual blocks, under the SGD, decay and cosine schedule that are usual on CIFAR-10."""

    def __init__(self) -> None:
        super().__init__(10, "sgd", 0.1, 5e-4, "cosine")
        self.features = nn.Sequential(normed(3, 24, 5, 4), nn.ReLU(), Block(24, 24, 1), Block(24, 48, 2))
        self.dropout = nn.Dropout(0.1)
        self.head = nn.Linear(48, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.dropout(self.features(2 * images - 1).mean((2, 3))))


class RowGRU(Classifier):
    """Reads a 28 x 28 image row by row."""

    def __init__(self) -> None:
        super().__init__(10, "adam", 5e-3, 0.0, "constant")
        self.gru = nn.GRU(28, 64, batch_first=True)
        self.dropout = nn.Dropout(0.2)
        self.head = nn.Linear(64, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.dropout(self.gru(images.flatten(1, 2))[0][:, -1]))


class Mixing(nn.Module):
    """A residual MLP along the last axis, after which the last two axes change places."""

    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = nn.Linear(width, 2 * width), nn.GELU(), nn.Dropout(0.1)
        self.branch = nn.Sequential(nn.LayerNorm(width), *hidden, nn.Linear(2 * width, width))

    def forward(self, features: Tensor) -> Tensor:
        return (features + self.branch(features)).mT


class Mixer(Classifier):
    """Mixes the 16 patches of a 32 x 32 image, and their channels, in turn (Tolstikhin et al., 2021)."""

    def __init__(self) -> None:
        super().__init__(10, "adamw", 3e-3, 0.05, "cosine")
        self.embed = nn.Conv2d(3, 48, 8, 8)
        self.blocks = nn.Sequential(*map(Mixing, (16, 48, 16, 48)))
        self.head = nn.Sequential(nn.LayerNorm(48), nn.Linear(48, 10))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.blocks(self.embed(2 * images - 1).flatten(2)).mean(2))
