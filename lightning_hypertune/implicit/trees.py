"""Nested tuples, lists and dicts of tensors, as the flat tensors that autograd and linear solvers take."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

Tree = Any  # A tensor, or nested containers of them.


def tensors_in(tree: Tree) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


class Template:
    """A tree with holes where its tensors were. Other leaves stay, as constants."""

    def __init__(self, leaves: list[Any], spec: pytree.TreeSpec) -> None:
        self.spec = spec
        self.holes = [index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        self.leaves = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def fill(self, tensors: Sequence[Tensor]) -> Tree:
        leaves = self.leaves.copy()
        for hole, tensor in zip(self.holes, tensors, strict=True):
            leaves[hole] = tensor
        return self.spec.unflatten(leaves)

    def match(self, tree: Tree, source: str) -> list[Any]:
        """What `tree` has in place of each hole. Dicts may be in another order; `source` is for errors."""
        if self.spec.type in (list, tuple) and isinstance(tree, list | tuple):
            tree = self.spec.type(tree)  # torch.autograd.grad returns a tuple, whatever it is given.
        try:
            leaves = self.spec.flatten_up_to(tree)
        except ValueError as error:
            raise ValueError(f"{source} must have the structure of the solution. {error}") from None
        return [leaves[hole] for hole in self.holes]


def take_apart(tree: Tree) -> tuple[list[Tensor], Template]:
    leaves, spec = pytree.tree_flatten(tree)
    template = Template(leaves, spec)
    return [leaves[hole] for hole in template.holes], template


class Layout:
    """Where each tensor of a solution lies in one flat vector."""

    def __init__(self, solution: Tree) -> None:
        tensors, self.template = take_apart(solution)
        if not tensors or not all(tensor.is_floating_point() for tensor in tensors):
            raise TypeError(
                f"The solution must be made of real floating-point tensors, but its dtypes are "
                f"{[tensor.dtype for tensor in tensors]}. Return other results beside it, with has_aux=True."
            )
        self.shapes = [tensor.shape for tensor in tensors]
        self.sizes = [tensor.numel() for tensor in tensors]
        self.dtypes = [tensor.dtype for tensor in tensors]

    def flatten(self, tree: Tree, source: str) -> Tensor:
        """One vector, of the widest dtype. `source` names the tree in errors."""
        leaves = self.template.match(tree, source)
        found = [leaf.shape if isinstance(leaf, Tensor) else type(leaf) for leaf in leaves]
        if found != self.shapes:
            raise ValueError(
                f"{source} must be made of tensors shaped like the solution's, {self.shapes}, not {found}."
            )
        parts = [leaf.flatten().to(dtype) for leaf, dtype in zip(leaves, self.dtypes, strict=True)]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def unflatten(self, flat: Tensor, *, copy: bool = False) -> Tree:
        parts = flat.split(self.sizes) if len(self.sizes) > 1 else [flat]
        # A view that changes nothing would still be one more step in every product of the backward pass.
        return self.template.fill(
            [
                (part if part.shape == shape else part.view(shape)).to(dtype, copy=copy)
                for part, shape, dtype in zip(parts, self.shapes, self.dtypes, strict=True)
            ]
        )


def as_tensors(tree: Tree, like: Sequence[Tensor]) -> Tree:
    """Turn arrays and numbers into tensors like the first floating-point one of `like`. None stays."""
    model = next(
        (tensor for tensor in like if tensor.is_floating_point()), torch.empty(0, dtype=torch.float64)
    )

    def convert(leaf: Any) -> Tensor | None:
        if leaf is None or isinstance(leaf, Tensor):
            return leaf
        if not (isinstance(leaf, int | float) or hasattr(leaf, "__array__")):
            raise TypeError(
                f"The solution must be made of tensors, arrays or numbers, not {type(leaf).__name__}. "
                "Return other results beside it, with has_aux=True."
            )
        if isinstance(leaf, int | float):
            return model.new_tensor(leaf)
        tensor = torch.from_numpy(leaf.__array__().copy())  # A copy, as torch refuses negative strides.
        return tensor if tensor.is_complex() else tensor.to(model)

    return pytree.tree_map(convert, tree)


def map_tensors(function: Callable[[Tensor, Tensor], Tensor], tree: Tree, other: Tree) -> Tree:
    """Combine the tensors of two trees of one structure."""
    tensors, template = take_apart(tree)
    return template.fill(
        list(map(function, tensors, template.match(other, "A function's result"), strict=True))
    )
