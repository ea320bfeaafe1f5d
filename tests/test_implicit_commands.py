"""The commands that run ImplicitCallback."""

from lightning_hypertune.examples import flipped_labels


def test_flipped_labels_are_found_and_their_harm_is_reduced(tmp_path):
    results = flipped_labels.main(["--out", str(tmp_path), "--epochs", "60"])
    assert min(results["auroc_influence"], results["auroc_example_weights"]) > 0.85
    assert results["test_loss_reweighted"] < results["test_loss_flipped"]
    assert (tmp_path / "flipped_labels.png").stat().st_size
