"""Image classifiers. Each takes batches of square images in [0, 1], channels first."""

from collections.abc import Sequence

from torch import Tensor, nn

from .supervised import Classifier, dropout_rates


class MLP(Classifier):
    """Dense layers, with dropout on the input and after each hidden layer."""

    def __init__(
        self,
        *,
        dropout: float | Sequence[float] = 0.0,
        widths: Sequence[int] = (256, 256),
        image_size: int = 28,
        in_channels: int = 1,
        classes: int = 10,
        optimizer: str = "adam",
        lr: float = 1e-3,
        weight_decay: float = 0.0,
        schedule: str = "constant",
    ) -> None:
        super().__init__(classes, optimizer, lr, weight_decay, schedule)
        self.save_hyperparameters()
        first, *rates = dropout_rates(dropout, len(widths) + 1)
        self.net = nn.Sequential(nn.Flatten(), nn.Dropout(first))
        features = in_channels * image_size**2
        for width, rate in zip(widths, rates, strict=True):
            self.net.extend([nn.Linear(features, width), nn.ReLU(), nn.Dropout(rate)])
            features = width
        self.net.append(nn.Linear(features, classes))

    def forward(self, images: Tensor) -> Tensor:
        return self.net(images)


class CNN(Classifier):
    """Strided convolutions and one wide dense layer, with dropout before and after that layer."""

    def __init__(
        self,
        *,
        dropout: float | Sequence[float] = 0.0,
        channels: Sequence[int] = (8, 16),
        stride: int = 2,
        width: int = 256,
        image_size: int = 28,
        in_channels: int = 1,
        classes: int = 10,
        optimizer: str = "adam",
        lr: float = 1e-3,
        weight_decay: float = 0.0,
        schedule: str = "constant",
    ) -> None:
        super().__init__(classes, optimizer, lr, weight_decay, schedule)
        self.save_hyperparameters()
        before, after = dropout_rates(dropout, 2)
        self.net = nn.Sequential()
        for out_channels in channels:
            self.net.extend([nn.Conv2d(in_channels, out_channels, 3, stride, padding=1), nn.ReLU()])
            in_channels, image_size = out_channels, (image_size - 1) // stride + 1
        self.net.extend([nn.Flatten(), nn.Dropout(before), nn.Linear(in_channels * image_size**2, width)])
        self.net.extend([nn.ReLU(), nn.Dropout(after), nn.Linear(width, classes)])

    def forward(self, images: Tensor) -> Tensor:
        return self.net(2 * images - 1)


class AlexNet(Classifier):
    """Five convolutions with BatchNorm and two dense layers.

    Its eight dropouts are, in order: the input's, a channel dropout for each convolution, and one for
    each dense layer.
    """

    def __init__(
        self,
        *,
        dropout: float | Sequence[float] = 0.05,
        channels: Sequence[int] = (16, 32, 48, 48, 32),
        width: int = 256,
        image_size: int = 32,
        in_channels: int = 3,
        classes: int = 10,
        optimizer: str = "adam",
        lr: float = 2e-3,
        weight_decay: float = 0.0,
        schedule: str = "constant",
    ) -> None:
        super().__init__(classes, optimizer, lr, weight_decay, schedule)
        self.save_hyperparameters()
        if len(channels) != 5:
            raise ValueError(f"channels must list the widths of 5 convolutions, not {channels!r}.")
        first, *rates = dropout_rates(dropout, 8)
        self.input_dropout = nn.Dropout(first)
        self.features = nn.Sequential()
        for index, out_channels in enumerate(channels):
            stride = 2 if index == 0 else 1
            self.features.append(nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False))
            in_channels, image_size = out_channels, (image_size - 1) // stride + 1
            if index in (0, 1, 4):
                self.features.append(nn.MaxPool2d(2, ceil_mode=True))
                image_size = (image_size + 1) // 2
            self.features.extend([nn.BatchNorm2d(out_channels), nn.ReLU(), nn.Dropout2d(rates[index])])
        self.head = nn.Sequential(nn.Flatten())
        for features, rate in zip((in_channels * image_size**2, width), rates[5:], strict=True):
            self.head.extend([nn.Linear(features, width), nn.ReLU(), nn.Dropout(rate)])
        self.head.append(nn.Linear(width, classes))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(self.input_dropout(2 * images - 1)))
