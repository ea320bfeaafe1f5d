"""The recipes on generated data. Downloads come from file:// addresses."""

import gzip
import io
import os
import shutil
import struct
import tarfile
import zipfile
from unittest import mock

import lightning as L
import numpy as np
import pytest
import torch
from hydra import compose, initialize_config_module
from PIL import Image
from small import QUIET
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset

from lightning_hypertune.configuration import resolve
from lightning_hypertune.experiment import run
from lightning_hypertune.recipes import cifar10, fashion_mnist, sst2
from lightning_hypertune.recipes.corrupted import CorruptedData
from lightning_hypertune.recipes.digits import DigitsData
from lightning_hypertune.recipes.files import DataError
from lightning_hypertune.recipes.ptb import LanguageModel, PTBData
from lightning_hypertune.recipes.splits import Rows, collate
from lightning_hypertune.recipes.tables import read_table
from lightning_hypertune.recipes.tabular import RED_WINE, Regressor, TabularData
from lightning_hypertune.recipes.vision import CNN, MLP, AlexNet

WORDS = ["a", "good", "bad", "film", "very", "dull", "fine"]


def write_idx(path, array):
    header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
    path.write_bytes(gzip.compress(header + array.astype(np.uint8).tobytes()))


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A folder for each data set, with small random files in its publisher's format."""
    root = tmp_path_factory.mktemp("published")
    rng = np.random.default_rng(0)
    for name in ("fashion_mnist", "ptb", "cifar10", "sst2", "tabular"):
        (root / name).mkdir()
    for split, count in (("train", 80), ("t10k", 20)):
        images = rng.integers(256, size=(count, 28, 28))
        write_idx(root / f"fashion_mnist/{split}-images-idx3-ubyte.gz", images)
        write_idx(root / f"fashion_mnist/{split}-labels-idx1-ubyte.gz", images[:, 0, 0] % 10)
    for split in ("train", "valid", "test"):
        lines = (" ".join(rng.choice(WORDS, 9)) for _ in range(40))
        (root / f"ptb/ptb.{split}.txt").write_text("\n".join(lines))
    with tarfile.open(root / "cifar10" / cifar10.ARCHIVE, "w:gz") as tar:
        for name in cifar10.BATCHES:
            records = rng.integers(256, size=(16, 3073), dtype=np.uint8)
            records[:, 0] = records[:, 1 + 1024] % 10
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}")
            member.size = records.size
            tar.addfile(member, io.BytesIO(records.tobytes()))
    trees = ["(4 (2 a) (4 (3 good) (2 film)))", "(2 (2 a) (2 film))", "(1 (2 very) (0 dull))"]
    with zipfile.ZipFile(root / "sst2" / sst2.ARCHIVE, "w") as archive:
        for name in sst2.FILES:
            archive.writestr(f"trees/{name}", "\n".join(trees * 12))
    table = rng.normal(size=(80, 4)) * [1, 10, 0, 50] + 5
    np.savetxt(root / "tabular" / RED_WINE, table, delimiter=";", header='"a";"b";"c";"quality"', comments="")
    return root


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """A folder with a tiny BERT of random weights, and its tokenizer."""
    import transformers

    folder = tmp_path_factory.mktemp("encoder")
    vocab = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    config = transformers.BertConfig(
        vocab_size=len(vocab), hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
    )
    transformers.BertModel(config).save_pretrained(folder)
    transformers.BertTokenizer(vocab=vocab).save_pretrained(folder)
    return str(folder)


IMAGES = ["data.train_size=48", "data.val_size=16", "data.batch_size=4"]
SMALL = {
    "digits": IMAGES,
    "fashion_mnist": [*IMAGES, "model.widths=[8,8]"],
    "corrupted": [*IMAGES, "model.width=8"],
    "cifar10": [*IMAGES, "model.channels=[8,8,8,8,8]", "model.width=16"],
    "ptb": [
        "model.width=8",
        "model.embedding_size=8",
        "data.vocab_size=8",
        "data.batch_size=4",
        "data.bptt=8",
    ],
    "sst2": ["data.train_size=24", "data.val_size=8", "data.test_size=8", "data.batch_size=2"],
    "tabular": ["model.widths=[8,8]", "data.batch_size=4"],
}
KNOB_COUNTS = {"ptb": 7, "cifar10": 15}


@pytest.mark.parametrize("recipe", SMALL)
@mock.patch.dict(os.environ)  # A run leaves its seed there.
def test_recipe_runs_plain_tuned_and_replayed(recipe, published, request, tmp_path):
    overrides = [f"recipe={recipe}", *SMALL[recipe], "trainer.accelerator=cpu"]
    overrides += ["+trainer.logger=false", "trainer.enable_progress_bar=false"]
    if recipe != "digits":
        overrides.append(f"data.dir='{published / recipe.replace('corrupted', 'fashion_mnist')}'")
    if recipe == "sst2":
        overrides.append(f"model.encoder='{request.getfixturevalue('encoder')}'")
    schedule = tmp_path / "delta_stn/schedule.csv"
    tuners = {
        "none": ["trainer.max_epochs=1"],
        "delta_stn": ["trainer.max_epochs=3", "tuner.every=3"],
        "replay": ["trainer.max_epochs=1", f"tuner.path='{schedule}'"],
    }
    results = {}
    for tuner, options in tuners.items():
        with initialize_config_module("lightning_hypertune.conf", version_base="1.3"):
            config = compose("config", [*overrides, f"tuner={tuner}", *options])
        config.logger.save_dir, config.search.name = str(tmp_path), recipe
        (tmp_path / tuner).mkdir()
        results[tuner] = run(resolve(config), tmp_path / tuner)
        assert results[tuner]["test_loss"] > 0
        assert {"test_accuracy", "test_perplexity", "test_rmse"} & set(results[tuner])

    assert results["none"]["values"] == {}
    assert results["replay"]["values"].keys() == results["delta_stn"]["values"].keys() != set()
    if recipe in KNOB_COUNTS:
        assert len(results["delta_stn"]["values"]) == KNOB_COUNTS[recipe]


def test_rows_give_the_same_batch_under_any_wrapper():
    rows = Rows(torch.randn(6, 3), torch.arange(6))
    for dataset in (rows, Subset(rows, range(6)), ConcatDataset([rows])):
        inputs, labels = next(iter(DataLoader(dataset, 4, collate_fn=collate)))
        assert torch.equal(inputs, rows.tensors[0][:4]) and labels.tolist() == [0, 1, 2, 3]


def test_splits_are_disjoint_and_ignore_the_training_seed(published):
    def first_pixels(seed):
        torch.manual_seed(seed)
        data = fashion_mnist.FashionMNISTData(published / "fashion_mnist", train_size=None, val_size=30)
        return [{tuple(image[0, 0].tolist()) for image in rows.tensors[0]} for rows in data.splits]

    train, val, test = first_pixels(0)
    assert (len(train), len(val), len(test)) == (50, 30, 20) and not train & val
    assert first_pixels(1) == [train, val, test]


@pytest.mark.parametrize("size", [5000, 0, -1, 0.5])
def test_impossible_sizes_are_named(size):
    with pytest.raises(DataError, match="train_size"):
        DigitsData(train_size=size).prepare_data()


@pytest.mark.parametrize(("model", "count"), [(MLP, 3), (CNN, 2), (AlexNet, 8)])
def test_each_dropout_takes_its_own_rate(model, count):
    rates = [index / 10 for index in range(count)]
    layers = [
        layer for layer in model(dropout=rates).modules() if isinstance(layer, nn.Dropout | nn.Dropout2d)
    ]
    assert [layer.p for layer in layers] == rates
    with pytest.raises(ValueError, match=f"list of {count}"):
        model(dropout=[*rates, 0.1])


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "sgd"])
def test_cosine_schedule_ends_at_zero(optimizer):
    trainer = L.Trainer(max_epochs=2, **QUIET)
    model = MLP(widths=[4], image_size=8, optimizer=optimizer, weight_decay=0.1, schedule="cosine")
    trainer.fit(model, DigitsData(train_size=64, val_size=8))
    (built,) = trainer.optimizers
    assert type(built).__name__.lower() == optimizer
    assert built.param_groups[0]["weight_decay"] == 0.1
    assert built.param_groups[0]["lr"] == pytest.approx(0, abs=1e-12)


@pytest.fixture
def make_data(request):
    def make(name, folder, **options):
        if name == "sst2":
            sizes = {"train_size": None, "val_size": None, "test_size": None}
            return sst2.SST2Data(folder, tokenizer=request.getfixturevalue("encoder"), **sizes, **options)
        if name == "ptb":
            return PTBData(folder, batch_size=4, bptt=8, **options)
        if name == "tabular":
            return TabularData(folder, **options)
        module = fashion_mnist.FashionMNISTData if name == "fashion_mnist" else cifar10.CIFAR10Data
        return module(folder, train_size=None, val_size=16, **options)

    return make


@pytest.mark.parametrize("name", ["fashion_mnist", "ptb", "cifar10", "sst2", "tabular"])
class TestFiles:
    def test_an_empty_folder_is_filled_once(self, name, make_data, published, tmp_path):
        fresh = make_data(name, tmp_path / "new", url=(published / name).as_uri())
        assert len(fresh.splits.train) > 0
        again = make_data(name, tmp_path / "new", url=(tmp_path / "nowhere").as_uri())
        assert torch.equal(again.splits.train.tensors[0], fresh.splits.train.tensors[0])

    def test_a_failed_download_says_what_to_do(self, name, make_data, tmp_path):
        with pytest.raises(DataError, match=r"Could not download .* data\.dir"):
            make_data(name, tmp_path, url=(tmp_path / "nowhere").as_uri()).prepare_data()
        assert not list(tmp_path.iterdir())

    def test_a_folder_of_other_things_is_left_alone(self, name, make_data, published, tmp_path):
        (tmp_path / "thesis.pdf").touch()
        with pytest.raises(DataError, match=r"lacks .* data\.dir"):
            make_data(name, tmp_path, url=(published / name).as_uri()).prepare_data()

    def test_a_damaged_file_is_named(self, name, make_data, published, tmp_path):
        shutil.copytree(published / name, tmp_path / "nested")
        path = min((tmp_path / "nested").iterdir())
        path.write_bytes(path.read_bytes()[:40] + b"\xff")
        with pytest.raises(DataError, match=f"{path.name} cannot be read"):
            make_data(name, tmp_path, url=None).prepare_data()


def test_fashion_mnist_finds_debians_folder_and_keeps_labels_with_images(published, monkeypatch):
    monkeypatch.setattr(fashion_mnist, "DEBIAN_FOLDER", published / "fashion_mnist")
    for rows in fashion_mnist.FashionMNISTData(train_size=40, val_size=10, url=None).splits:
        images, labels = rows.tensors
        assert torch.equal((images[:, 0, 0, 0] * 255).round().long() % 10, labels)


@pytest.mark.parametrize("corruption", ["noise", "rotation", "translation", "occlusion"])
def test_corruption_spares_the_training_set(corruption, published):
    def splits(**options):
        data = CorruptedData(published / "fashion_mnist", train_size=40, val_size=10, **options)
        return [rows.tensors[0] for rows in data.splits]

    clean, corrupted = splits(corruption="none"), splits(corruption=corruption)
    assert [torch.equal(a, b) for a, b in zip(clean, corrupted, strict=True)] == [True, False, False]
    torch.testing.assert_close(splits(corruption=corruption), corrupted, rtol=0, atol=0)
    torch.testing.assert_close(splits(corruption=corruption, severity=0), clean, rtol=0, atol=1e-5)


def test_cifar10_reads_the_same_images_from_every_layout(published, make_data, tmp_path):
    packed = make_data("cifar10", published / "cifar10").splits
    images, labels = packed.test.tensors
    assert torch.equal((images[:, 1, 0, 0] * 255).round().long() % 10, labels)

    shutil.unpack_archive(published / "cifar10" / cifar10.ARCHIVE, tmp_path / "unpacked", filter="data")
    assert torch.equal(make_data("cifar10", tmp_path / "unpacked").splits.test.tensors[0], images)

    for split, rows in (("train", packed.train), ("test", packed.test)):
        for index, (image, label) in enumerate(zip(*rows.tensors, strict=True)):
            path = tmp_path / f"folders/{split}/class{label}/{index}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray((image * 255).round().byte().permute(1, 2, 0).numpy()).save(path)
    found = make_data("cifar10", tmp_path / "folders").splits.test.tensors

    def pairs(images, labels):
        return sorted(zip(images.flatten(1).tolist(), labels.tolist(), strict=True))

    assert pairs(*found) == pairs(images, labels)


def test_ptb_batches_continue_each_other(published, make_data):
    first, second, *_ = make_data("ptb", published / "ptb", vocab_size=5).train_dataloader()
    assert torch.equal(first[0][:, 1:], first[1][:, :-1])
    assert torch.equal(first[1][:, -1], second[0][:, 0])
    assert first[0].max() == 4


def test_language_model_carries_its_state_within_an_epoch_only(published, make_data):
    model = LanguageModel(vocab_size=10, embedding_size=4, width=4)
    words = torch.randint(10, (4, 6))
    halves = torch.cat([model(words[:, :3]), model(words[:, 3:])], dim=1)
    model.on_train_epoch_start()
    torch.testing.assert_close(halves, model(words))

    trainer, data = L.Trainer(**QUIET), make_data("ptb", published / "ptb")
    (scores,) = trainer.test(model, data, verbose=False)
    assert [scores] == trainer.test(model, data, verbose=False)
    assert scores["test_perplexity"] == pytest.approx(np.exp(scores["test_loss"]), rel=1e-4)
    assert not any(isinstance(layer, nn.Dropout) for layer in model.modules())
    assert dict(LanguageModel(output_dropout=0.0).named_modules())["output_dropout"].p == 0


def test_sst2_reads_trees_and_labelled_lines_alike(published, make_data, tmp_path):
    for name in sst2.FILES:
        (tmp_path / name).write_bytes(b"1 a good film\r\n\r\n0\tvery dull\r\n" * 12)
    trees, lines = (make_data("sst2", folder).splits.val.tensors for folder in (published / "sst2", tmp_path))
    torch.testing.assert_close(trees, lines)
    assert trees[0].unique().numel() == 8

    (tmp_path / "dev.txt").write_text("1 a good film\nvery dull\n")
    with pytest.raises(DataError, match=r"dev\.txt, line 2"):
        make_data("sst2", tmp_path).prepare_data()


def test_text_classifier_trains_with_dropout_on_and_ignores_padding(encoder):
    model = sst2.TextClassifier(encoder)
    assert all(module.training for module in model.modules())
    tokens = torch.tensor([[2, 5, 3, 0, 0], [2, 6, 7, 8, 3]])
    model.eval()
    torch.testing.assert_close(model(tokens, tokens > 0)[:1], model(tokens[:1], tokens[:1] > 0))


def test_rmse_is_in_the_tables_units(published):
    data = TabularData(published / "tabular", target="quality")
    model = Regressor(data.features, target_scale=data.target_scale)
    (scores,) = L.Trainer(**QUIET).test(model, data, verbose=False)
    assert data.features == 3 and 35 < data.target_scale < 65
    assert scores["test_rmse"] == pytest.approx(data.target_scale * scores["test_loss"] ** 0.5, rel=1e-4)


def test_one_of_several_tables_must_be_chosen(published, tmp_path):
    for name in ("one.csv", "two.txt"):
        shutil.copy(published / "tabular" / RED_WINE, tmp_path / name)
    with pytest.raises(DataError, match=r"data\.file=one\.csv"):
        TabularData(tmp_path).prepare_data()
    with pytest.raises(DataError, match="one of: a, b, c, quality"):
        TabularData(tmp_path, file="two.txt", target="price").prepare_data()


@pytest.mark.parametrize(
    ("text", "options", "names"),
    [
        ("1.5 \t2  -3\n4 5e1 6\n\n", {}, []),
        ("\ufeffx,y,z\r\n1.5,2,-3\r\n,,\r\n4,50,6", {}, ["x", "y", "z"]),
        ('Trial 7, 2024\n\n"x 1";y;z;\n1.5;2;-3;\n# redone\n4;"50";6;\n', {}, ["x 1", "y", "z"]),
        ("My first long title\nx y z\n1.5 2 -3\n4 50 6\n", {}, ["x", "y", "z"]),
        ("x;y;z\n1,5;2;-3\n4;50,0;6\n", {"decimal": ","}, ["x", "y", "z"]),
        (",x,y,z,note\n0,1.5,2,-3,ok\n1,4,50,6,\n", {"drop": [0, "note"]}, ["x", "y", "z"]),
    ],
)
def test_tables_are_read_as_people_save_them(text, options, names, tmp_path):
    (tmp_path / "table.csv").write_bytes(text.encode())
    table = read_table(tmp_path / "table.csv", **options)
    assert (table.values.tolist(), table.names) == ([[1.5, 2, -3], [4, 50, 6]], names)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y,z\n1,2,3\n4,,6\n", "line 3, column 2: the cell is empty"),
        ("x,y,z\n1,2,\n4,5,\n", "line 2, column 3: the cell is empty"),
        ("x,y,z\n#DIV/0!,2,3\n4,5,6\n", "line 2, column 1: '#DIV/0!' is not"),
        ("x,y\n1,n/a\n4,5\n", "line 2, column 2: 'n/a' is not"),
        ("1 2 nan\n4 5 6\n", "line 1, column 3: 'nan' is not"),
        ("1 2 3\n4 5\n7 8 9\n", "line 2: 2 cells where other rows have 3"),
        ("x;y\n1,5;2\n", r"line 2, column 1: '1,5' .*data\.decimal"),
        ("x,y,z\n", "no rows of numbers"),
    ],
)
def test_a_bad_table_is_refused_with_line_and_cause(text, message, tmp_path):
    (tmp_path / "table.csv").write_text(text)
    with pytest.raises(DataError, match=message):
        read_table(tmp_path / "table.csv")
