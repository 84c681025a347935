"""`Sequential`: layers applied one after another."""

from collections.abc import Callable, Iterator
from typing import Any

from .module import Module

type Layer = Callable[[Any], Any]


class Sequential(Module):
    """Pass the input through each of `layers`: modules, or functions such as `tr.relu`."""

    def __init__(self, *layers: Layer) -> None:
        for index, layer in enumerate(layers):
            if not callable(layer) or isinstance(layer, type):
                raise TypeError(
                    f"Sequential takes modules or functions, one for each argument, but argument "
                    f"{index} is {layer!r}"
                )
        self.layers = list(layers)

    def forward(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x

    def __getitem__(self, index: int | slice) -> Layer:
        return Sequential(*self.layers[index]) if isinstance(index, slice) else self.layers[index]

    def __iter__(self) -> Iterator[Layer]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)

    def __repr__(self) -> str:
        return f"Sequential({', '.join(getattr(x, '__name__', repr(x)) for x in self.layers)})"
