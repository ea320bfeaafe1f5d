"""Fine-tuning a pretrained text encoder on SST-2 sentiment (Socher et al., 2013)."""

import re
import zipfile
import zlib
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .files import DataError, fetch, find, reading
from .splits import InMemoryData, Rows, Splits, draw, require_counts
from .supervised import Classifier, dropout_rates

URL = "https://nlp.stanford.edu/sentiment"
ARCHIVE = "trainDevTestTrees_PTB.zip"
FILES = ["train.txt", "dev.txt", "test.txt"]
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


class TextClassifier(Classifier):
    """A Hugging Face encoder, given by name or folder, with a linear layer on its mean token.

    `dropout` replaces the rate of every dropout layer; None keeps the encoder's own, and 0.1 on the mean.
    """

    def __init__(
        self,
        encoder: str = ENCODER,
        *,
        dropout: float | None = None,
        freeze_embeddings: bool = True,
        classes: int = 2,
        optimizer: str = "adamw",
        lr: float = 1e-4,
        weight_decay: float = 0.01,
        schedule: str = "cosine",
    ) -> None:
        super().__init__(classes, optimizer, lr, weight_decay, schedule)
        self.save_hyperparameters()
        self.encoder = _pretrained("AutoModel", encoder)
        # The pooler plays no part in the loss, and DDP refuses parameters that get no gradient.
        if getattr(self.encoder, "pooler", None) is not None:
            self.encoder.pooler = None
        self.encoder.get_input_embeddings().requires_grad_(not freeze_embeddings)
        self.dropout = nn.Dropout(0.1)
        self.head = nn.Linear(self.encoder.config.hidden_size, classes)
        for module in self.modules():
            if dropout is not None and isinstance(module, nn.Dropout):
                (module.p,) = dropout_rates(dropout, 1)
        # from_pretrained returns the encoder in eval mode, with its dropout off, and Lightning leaves it so.
        self.train()

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        longest = int(mask.sum(1).max())
        tokens, mask = tokens[:, :longest], mask[:, :longest]
        states = self.encoder(input_ids=tokens, attention_mask=mask).last_hidden_state
        mean = (states * mask.unsqueeze(-1)).sum(1) / mask.sum(1, keepdim=True)
        return self.head(self.dropout(mean))


class SST2Data(InMemoryData):
    """Batches of `(tokens, mask, label)`, padded on the right. A size of None takes the whole file.

    `dir` holds train.txt, dev.txt and test.txt, where a line is 0 or 1, a space and the sentence; or
    the publisher's archive of parse trees, packed or unpacked, whose neutral sentences are left out.
    """

    def __init__(
        self,
        dir: str | Path = "data/sst2",
        *,
        tokenizer: str = ENCODER,
        train_size: int | None = 400,
        val_size: int | None = 200,
        test_size: int | None = 400,
        max_length: int = 32,
        batch_size: int = 8,
        split_seed: int = 0,
        url: str | None = URL,
    ) -> None:
        super().__init__(batch_size)
        require_counts(max_length=max_length)
        self.folder = Path(dir).expanduser()
        self.sizes = {"train_size": train_size, "val_size": val_size, "test_size": test_size}
        self.tokenizer, self.max_length = tokenizer, max_length
        self.split_seed = split_seed
        self.url = url

    def load(self) -> Splits:
        files = self._read_files()
        tokenizer = _pretrained("AutoTokenizer", self.tokenizer, padding_side="right")
        splits = []
        for examples, (option, size) in zip(files, self.sizes.items(), strict=True):
            (rows,) = draw(len(examples), self.split_seed, **{option: size})
            labels, sentences = zip(*(examples[row] for row in rows.tolist()), strict=True)
            encoded = tokenizer(
                list(sentences),
                padding=True,
                truncation=True,
                max_length=self.max_length,
                return_tensors="pt",
            )
            splits.append(Rows(encoded["input_ids"], encoded["attention_mask"], torch.tensor(labels)))
        return Splits(*splits)

    def _read_files(self) -> list[list[tuple[int, str]]]:
        if find(self.folder, ARCHIVE) or not any(self.folder.glob("[!.]*")):
            (path,) = fetch(self.folder, [ARCHIVE], self.url)
            faults = (zipfile.BadZipFile, zlib.error, KeyError)
            with reading(path, "the treebank's archive", *faults), zipfile.ZipFile(path) as archive:
                return [_parse(archive.read(f"trees/{name}"), path / name) for name in FILES]
        files = []
        for path in fetch(self.folder, FILES, None):
            with reading(path, "UTF-8 text"):
                files.append(_parse(path.read_bytes(), path))
        return files


def _parse(content: bytes, path: Path) -> list[tuple[int, str]]:
    examples = []
    for number, line in enumerate(content.decode("utf-8-sig").split("\n"), start=1):
        if labelled := re.fullmatch(r"([01])\s+(.+)", line.strip()):
            examples.append((int(labelled[1]), labelled[2]))
        elif tree := re.match(r"\(([0-4]) ", line):
            sentence = " ".join(re.findall(r"\([0-4] ([^()]+)\)", line))
            if tree[1] != "2":
                examples.append((int(tree[1] > "2"), sentence.replace("-LRB-", "(").replace("-RRB-", ")")))
        elif line.strip():
            raise DataError(
                f"{path}, line {number}: expected 0 or 1, a space and a sentence, not {line.strip()[:40]!r}. "
                "Correct or remove that line."
            )
    if not examples:
        raise DataError(f"{path} has no sentences. Replace it with a good copy.")
    return examples


def _pretrained(auto_class: str, name: str, **options: Any) -> Any:
    if find_spec("transformers") is None:
        raise DataError("The sst2 recipe needs Hugging Face's library: pip install transformers")
    import transformers

    try:
        return getattr(transformers, auto_class).from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        raise DataError(
            f"Could not load {name!r}: {str(error).splitlines()[0]} "
            "Set model.encoder to a model on the Hugging Face Hub, or to a folder that holds one."
        ) from error
