"""Two real processes over gloo."""

import os
import subprocess
import sys
from pathlib import Path

import torch

SCRIPT = """
import small, torch
from lightning_hypertune import STNCallback

class Faulty(small.Net):
    def validation_step(self, batch, batch_idx):
        return self.loss(batch) * (float("nan") if (self.global_rank, self.global_step) == (1, 10) else 1.0)

tuner = STNCallback(holdout=0.25, every=2)
trainer = small.fit(tuner, model=Faulty, data=small.loaders()[:1], strategy="ddp", devices=2, max_epochs=20)
result = tuner.state_dict(), trainer.lightning_module.state_dict()
torch.save(result, f"{trainer.global_rank}.pt")
"""


def test_ranks_agree_and_skip_a_round_together(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    run = subprocess.run(
        [sys.executable, "train.py"],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("Validation loss:") == 1

    (first, weights), (second, other_weights) = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    assert first["schedule"] == second["schedule"]
    assert len(set(first["schedule"]["columns"]["dropout/net.2"])) > 2
    assert first["loop"]["skipped_rounds"] == second["loop"]["skipped_rounds"] == 1
    torch.testing.assert_close(weights, other_weights, rtol=0, atol=0)
    torch.testing.assert_close(first["loop"]["estimator"], second["loop"]["estimator"], rtol=0, atol=0)
