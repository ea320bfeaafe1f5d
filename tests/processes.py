"""Runs a function in real processes. They are forked from a server that has done the slow imports once."""

import multiprocessing
import os
import tempfile
import traceback
import warnings
from multiprocessing.connection import wait
from pathlib import Path

import conftest  # noqa: F401 (it makes each process quiet)
import lightning as L
import torch

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        *("lightning_hypertune.cli", "pytorch_lightning", "pytest", "matplotlib.figure"),
        *("torch._dynamo", "torch.distributed.checkpoint.state_dict"),
    ]
)
# Only a process that hangs takes this long.
PATIENCE = 120


class Reseed(L.Callback):
    """Lightning does not store the random state, so plain runs resume exactly only with this."""

    def on_train_batch_start(self, trainer, *args):
        torch.manual_seed(10 * trainer.global_step + trainer.global_rank)


def _main(rank, count, backend, folder, function, arguments):
    warnings.simplefilter("ignore")
    try:
        if count > 1:
            os.environ.update(LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
            store = f"file://{folder}/store"
            torch.distributed.init_process_group(backend, store, rank=rank, world_size=count)
        torch.save(function(*arguments), f"{folder}/{rank}.pt")
        if count > 1:
            torch.distributed.barrier()
    except BaseException:
        Path(folder, f"{rank}.error").write_text(f"Rank {rank}: {traceback.format_exc()}")
        os._exit(1)


def on_ranks(count, function, *arguments, backend="gloo", exit_code=0):
    """What `function(*arguments)` returns in each of `count` processes: the ranks of a Trainer."""
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            CONTEXT.Process(target=_main, args=(rank, count, backend, folder, function, arguments))
            for rank in range(count)
        ]
        try:
            for process in processes:
                process.start()
            while running := [process for process in processes if process.is_alive()]:
                assert wait([process.sentinel for process in running], PATIENCE), "The processes hang."
                if any(process.exitcode for process in processes):
                    break
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
                    process.join()
        codes = [process.exitcode for process in processes]
        errors = "\n".join(path.read_text() for path in sorted(Path(folder).glob("*.error")))
        assert codes == [exit_code] * count, errors or codes
        if not exit_code:
            return [torch.load(f"{folder}/{rank}.pt", weights_only=False) for rank in range(count)]
