"""Follows a checkpoint's tensors into a model's parameters, on the meta device."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def _storage(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


# The operations that take a matrix's rows out of their order.
REORDERING = {"transpose", "permute", "t", "index", "index_select", "flip", "cat", "clone"}


class Origins(TorchDispatchMode):  # type: ignore[misc]
    """While it is active, the result of each operation inherits the origins of its inputs."""

    def __init__(self) -> None:
        super().__init__()
        # For each storage, the tensors of the checkpoint that reached it, and at which offset they first did.
        self._origins: dict[int, dict[str, int]] = {}
        # A freed storage's address could be given to another.
        self._alive: list[Any] = []
        self.reordered: set[str] = set()

    def tensor(self, name: str, shape: list[int]) -> Any:
        tensor = torch.empty(shape, dtype=torch.bfloat16, device="meta")
        self._alive.append(tensor)
        self._origins[_storage(tensor)] = {name: 0}
        return tensor

    def of(self, tensor: Any) -> list[str]:
        """The names that reached `tensor`, in the order in which they lie there."""
        origins = self._origins.get(_storage(tensor), {})
        return sorted(origins, key=origins.__getitem__)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        names = [name for tensor in inputs for name in self.of(tensor)]
        if function.overloadpacket.__name__ in REORDERING:
            self.reordered.update(names)
        for output in tree_leaves(result):
            if names and isinstance(output, torch.Tensor):
                self._alive.append(output)
                origins = self._origins.setdefault(_storage(output), {})
                for name in names:
                    origins.setdefault(name, output.storage_offset())
        return result
