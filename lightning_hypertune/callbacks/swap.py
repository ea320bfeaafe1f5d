"""Makes whole weights for a pass out of stand-ins that are only pieces of them."""

import ctypes
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..stn.objective import Pieces
from ..stn.shards import piece
from .sharding import Sharding
from .write_watch import checksums

StandIns = Mapping[int, Tensor]

# With more trainable numbers than this, a copy of them all would show in the run's peak memory.
LARGE = 2**25
# glibc does not reuse a freed gradient's block for the next of the same size, so its heap would grow by
# all of them. This call hands free blocks back to the system.
_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


class Swap:
    """A stand-in holds one process's rows of a weight, and maybe only some of their columns.

    The piece is written into a copy of the weight. FSDP reads the real weight, so there it is written into
    that, and the old content is put back afterwards. The same saves memory in a large model, for each weight
    that passes have been seen to leave alone.
    """

    def __init__(self, module: nn.Module, sharding: Sharding) -> None:
        self._module, self._sharding = module, sharding
        self.large = sum(p.numel() for p in module.parameters() if p.requires_grad) > LARGE
        self._left_alone: dict[int, bool] = {}
        self._collectors: dict[Tensor, Callable[[Tensor], None]] = {}

    @contextmanager
    def __call__(self, stand_ins: StandIns, *, in_place: bool = True) -> Iterator[StandIns]:
        """Gives the whole weights. Afterwards, each stand-in has its piece of their gradients."""
        strides = stand_ins.strides if isinstance(stand_ins, Pieces) else {}
        if not (strides or self._sharding or self.large):
            yield stand_ins
            return
        named = {name: p for name, p in self._module.named_parameters() if id(p) in stand_ins}
        exposed = {key for key in strides if in_place and self._left_alone.get(key)}
        wholes = dict(stand_ins)
        with self._sharding.lent(), ExitStack() as stack:
            for weight in named.values():
                key = id(weight)
                if key in strides or isinstance(weight, DTensor):
                    wholes[key] = stack.enter_context(
                        self._whole(weight, stand_ins[key], strides.get(key, 1), key in exposed)
                    )
            if self.large:
                stack.enter_context(self._watching(named, wholes, exposed))
            yield wholes

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """In a backward pass, keep only the piece of each gradient, as soon as it is there."""
        with ExitStack() as hooks:
            for whole, collect in self._collectors.items():
                hooks.enter_context(whole.register_post_accumulate_grad_hook(collect))
            yield

    @contextmanager
    def _whole(self, weight: Tensor, stand_in: Tensor, stride: int, exposed: bool) -> Iterator[Tensor]:
        def collect(whole: Tensor) -> None:
            if (gradient := whole.grad) is not None:
                gradient = piece(gradient.to_dense() if gradient.is_sparse else gradient, stride).contiguous()
                stand_in.grad = gradient if stand_in.grad is None else stand_in.grad.add_(gradient)
                whole.grad = None
                if exposed and whole.is_cpu and _TRIM is not None:
                    _TRIM(0)

        sharded = isinstance(weight, DTensor)
        with ExitStack() as undo:
            if sharded or exposed:
                # `data` has a version counter of its own, so graphs that the run holds stay valid.
                saved = piece(weight, stride if exposed else 1).data
                undo.callback(saved.copy_, saved.clone())
            whole = weight
            if not sharded:
                whole = (weight.data if exposed else weight.detach().clone()).requires_grad_()
                self._collectors[whole] = collect
                undo.callback(self._collectors.pop, whole)
            piece(whole, stride).data.copy_(stand_in.detach())
            yield whole
            collect(whole)

    @contextmanager
    def _watching(self, named: Mapping[str, Tensor], wholes: StandIns, exposed: set[int]) -> Iterator[None]:
        seen = [wholes[id(weight)] for weight in named.values()]
        before = checksums(seen)
        yield
        unchanged = torch.eq(checksums(seen), before).tolist()
        for (name, weight), same in zip(named.items(), unchanged, strict=True):
            self._left_alone[id(weight)] = same and self._left_alone.get(id(weight), True)
            if id(weight) in exposed and not same:
                warnings.warn(
                    f"A step began to write to {name}, and one extra write by a tuning pass has reached it. "
                    "Move that code to on_train_batch_end.",
                    stacklevel=2,
                )
