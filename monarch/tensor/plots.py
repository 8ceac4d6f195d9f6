"""Looking at one rank's values."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from monarch.tensor import torch_hooks
from monarch.tensor.activation import no_mesh
from monarch.tensor.reading import inspect

_MOST_PANELS = 16


def show(obj: Any, shard: Mapping[str, int] | None = None, **coordinates: int) -> None:
    """Plot one rank's values of a tensor, or of those in a list or dict: vectors as lines, and the rest as images."""
    try:
        from matplotlib import pyplot
    except ImportError:
        raise ImportError("show draws with matplotlib: pip install matplotlib") from None
    fetched = inspect(obj, shard, **coordinates)
    named = fetched.items() if isinstance(fetched, dict) else [("", fetched)]
    with no_mesh.activate():
        tensors = [(str(name), leaf) for name, each in named for leaf in torch_hooks.tree_leaves(each)]
        panels = [panel for name, leaf in tensors if torch.is_tensor(leaf) for panel in _panels(name, leaf.detach())]
        if not panels:
            raise ValueError(
                "There is nothing to plot: show takes tensors that are not empty, or lists and dicts of them."
            )
        count = min(len(panels), _MOST_PANELS)
        columns = min(count, 4)
        rows = math.ceil(count / columns)
        figure = pyplot.figure(figsize=(3.6 * columns, 3 * rows), layout="constrained")
        if count < len(panels):
            figure.suptitle(f"The first {count} of {len(panels)}")
        for at, (title, values) in enumerate(panels[:count]):
            axes = figure.add_subplot(rows, columns, at + 1)
            axes.set_title(title, parse_math=False)
            if values.dim() == 1:
                axes.plot(values.numpy(), marker="." if len(values) <= 100 else "")
            else:
                figure.colorbar(axes.imshow(values.numpy(), aspect="auto"))
    pyplot.show()


def _panels(name: str, tensor: torch.Tensor) -> list[tuple[str, torch.Tensor]]:
    values = (tensor.abs() if tensor.is_complex() else tensor).double()
    if not values.numel():
        return []
    if values.dim() <= 2:
        return [(name, torch.atleast_1d(values))]
    return [(f"{name}[{at}]", each) for at, each in enumerate(values.flatten(0, -3))]
