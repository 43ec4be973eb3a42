"""torch.compile, where it proves to work.

What is compiled is a function of plain tensors that never communicates. It therefore compiles
under every kind of parallelism, and a rank can try it, or do without, on its own.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from muster_workloads import first_use

Function = Callable[..., tuple[Tensor, ...]]


class Fused:
    """`function`, compiled. The compiler makes new code for each form of the inputs, so the first
    call with each tries it against `plain`, on copies. After a fault, new forms stay plain."""

    def __init__(self, function: Function, plain: Function | None = None) -> None:
        self._function, self._plain = function, plain or function
        self._compiled: Function | None = None
        self._has_failed = False
        # A form keeps its choice, since a checkpoint's second pass must save what its first did.
        self._chosen: dict[tuple[object, ...], Function] = {}

    def __call__(self, *inputs: Any) -> tuple[Tensor, ...]:
        form = (torch.is_grad_enabled(), *map(_form, tree_leaves(inputs)))
        if form not in self._chosen:
            self._chosen[form] = self._choose(inputs)
        return self._chosen[form](*inputs)

    def _choose(self, inputs: Sequence[Any]) -> Function:
        if not self._has_failed:
            name = f"torch.compile for {self._function.__name__.strip('_').replace('_', ' ')}"
            self._has_failed = not first_use.passes(name, lambda: self._trial(inputs))
        return self._compiled if self._compiled and not self._has_failed else self._plain

    def _trial(self, inputs: Sequence[Any]) -> Iterator[str | None]:
        # Without `fullgraph`, torch would run plainly what it cannot compile, and not say so.
        compiled = self._compiled or torch.compile(self._function, dynamic=False, fullgraph=True)
        self._compiled = compiled
        # One output's gradient at a time, since a large one would hide a fault in another.
        for number in itertools.count():
            # A checkpoint counts what is saved inside it, and its second pass has no trial.
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
                found, expected = (_results(one, inputs, number) for one in (compiled, self._plain))
            if not expected:
                break
            pairs = {name: (found[name], expected[name]) for name in expected}
            yield first_use.difference(pairs, inputs[0].dtype)
            del found, expected, pairs  # before the next ones are made


def _form(one: Any) -> object:
    if not torch.is_tensor(one):
        return one
    return type(one), one.shape, one.stride(), one.dtype, one.requires_grad


def _copy(one: Tensor) -> Tensor:
    """Of the very same form, or the real call would compile other code than the trial has run."""
    copy = one.new_empty_strided(one.shape, one.stride()).copy_(one.detach())
    if type(one) is nn.Parameter:  # isinstance also takes a DTensor weight's local part
        return nn.Parameter(copy, one.requires_grad)
    return copy.requires_grad_(one.requires_grad)


def _results(function: Function, inputs: Sequence[Any], number: int) -> dict[str, Tensor]:
    """Output `number` if there is one, and the gradients that come from it."""
    copies = tree_map_only(Tensor, _copy, inputs)
    outputs = function(*copies)
    if number == len(outputs):
        return {}
    results = {f"result {number + 1}": outputs[number].detach()}
    if outputs[number].requires_grad:
        noise = [torch.zeros_like(out) for out in outputs]
        noise[number].normal_(generator=torch.Generator(noise[number].device).manual_seed(0))
        leaves = [one for one in tree_leaves(copies) if torch.is_tensor(one) and one.requires_grad]
        grads = torch.autograd.grad(outputs, leaves, noise)
        results |= {f"gradient {place}": grad for place, grad in enumerate(grads, 1)}
    return results
