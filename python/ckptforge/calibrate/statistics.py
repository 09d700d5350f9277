"""Collects the sum of squares of every input column of every matrix that a model multiplies by."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .names import split_expert

# `@` reaches a mode as `Tensor.matmul` or as `Tensor.__matmul__`, depending on torch's version.
PRODUCTS = {torch.matmul, torch.bmm, torch.mm, torch.Tensor.matmul, torch.Tensor.__matmul__, torch.Tensor.bmm}


@dataclass
class Sums:
    """The statistics of one matrix, or of one module in all of a layer's experts."""

    squares: torch.Tensor
    """[experts, columns], on the device that computes them."""
    counts: torch.Tensor
    """The tokens that each expert has had."""


class Collector(TorchFunctionMode):  # type: ignore[misc]
    """Watches products, not modules, since transformers holds experts in stacks and calls no module for one."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model
        self.sums: dict[str, Sums] = {}
        """By the module's name, without an expert's number."""
        self.running: list[tuple[str, torch.nn.Module]] = []
        self.expert_counts: dict[str, int] = {}
        for name, _ in model.named_modules():
            module, expert = split_expert(name)
            if expert is not None:
                self.expert_counts[module] = max(self.expert_counts.get(module, 0), expert + 1)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, module in self.model.named_modules():
                if any(parameter.ndim > 1 for parameter in module.parameters(recurse=False)):
                    hooks.enter_context(module.register_forward_pre_hook(partial(self.enter, name)))
                    hooks.enter_context(module.register_forward_hook(self.leave))
            with self, torch.no_grad():
                yield

    def enter(self, name: str, module: torch.nn.Module, _arguments: Any) -> None:
        self.running.append((name, module))

    def leave(self, *_: Any) -> None:
        self.running.pop()

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.running and len(args) > 1 and (function is torch.nn.functional.linear or function in PRODUCTS):
            self.observe(args[0], args[1])
        return function(*args, **(kwargs or {}))

    def observe(self, inputs: torch.Tensor, weight: torch.Tensor) -> None:
        # The parameters are looked up anew each time, since offloading replaces them at every call.
        owner, module = self.running[-1]
        for name, parameter in module.named_parameters(recurse=False):
            offset = weight.data_ptr() - parameter.data_ptr()
            if weight.device == parameter.device and 0 <= offset < parameter.nbytes:
                self.add_product(owner if name == "weight" else f"{owner}.{name}", parameter, offset, inputs, weight)

    def add_product(
        self, name: str, parameter: torch.Tensor, offset: int, inputs: torch.Tensor, weight: torch.Tensor
    ) -> None:
        """`weight` is `parameter` or a view of it, from the byte `offset`."""
        if parameter.ndim == 2:
            module, expert = split_expert(name)
            self.add(module, expert or 0, self.expert_counts.get(module, 1), inputs)
        elif parameter.ndim == 3 and weight.ndim == 2:
            self.add(name, offset // (parameter.stride(0) * parameter.element_size()), len(parameter), inputs)
        elif parameter.ndim == 3 and inputs.ndim == 3 and len(inputs) == len(parameter):
            # Llama 4 gives every token to every expert, as zeros where the router chose another.
            for expert, rows in enumerate(inputs):
                self.add(name, expert, len(parameter), rows[rows.any(dim=-1)])

    def add(self, module: str, expert: int, experts: int, inputs: torch.Tensor) -> None:
        rows = inputs.reshape(-1, inputs.shape[-1]).float()
        if module not in self.sums:
            self.sums[module] = Sums(rows.new_zeros(experts, rows.shape[1]), torch.zeros(experts, dtype=torch.int64))
        sums = self.sums[module]
        sums.squares[expert] += rows.square().sum(dim=0)
        sums.counts[expert] += len(rows)
