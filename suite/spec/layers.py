"""Layers."""

from __future__ import annotations

from dataclasses import dataclass

from stepmark.suite.aliases import Shape, Size2d

ACTIVATIONS = ("relu", "leaky_relu", "tanh", "sigmoid", "gelu", "silu", "elu", "softplus", "sin")
LAYER_TYPES = (
    *("linear", "conv2d", "max_pool2d", "avg_pool2d", "global_avg_pool2d", "flatten"),
    *("batch_norm", "layer_norm", "dropout", "residual", *ACTIVATIONS),
)


@dataclass(frozen=True)
class Layer:
    """One layer with its sizes worked out. Shapes leave out the batch axis."""

    type: str
    position: str  # counted from 1; "5.2" is the second layer in the residual block at 5
    in_shape: Shape
    out_shape: Shape
    bias: bool = True
    kernel: Size2d = (1, 1)
    stride: Size2d = (1, 1)
    padding: Size2d = (0, 0)
    dilation: Size2d = (1, 1)
    groups: int = 1
    eps: float = 1e-5
    momentum: float = 0.1
    p: float = 0.5
    slope: float = 0.01
    alpha: float = 1.0
    layers: tuple[Layer, ...] = ()

    @property
    def name(self) -> str:
        return f"layer{self.position}"

    @property
    def parameters(self) -> dict[str, Shape]:
        """Trained arrays by their backend-neutral names, in PyTorch's layout."""
        weight: Shape
        if self.type == "linear":
            weight, bias = (self.out_shape[0], self.in_shape[0]), self.out_shape
        elif self.type == "conv2d":
            bias = self.out_shape[:1]
            weight = (*bias, self.in_shape[0] // self.groups, *self.kernel)
        elif self.type in ("batch_norm", "layer_norm"):
            weight = bias = self.in_shape[:1] if self.type == "batch_norm" else self.in_shape
        else:
            return {}
        return {f"{self.name}.weight": weight} | ({f"{self.name}.bias": bias} if self.bias else {})

    @property
    def statistics(self) -> dict[str, Shape]:
        names = ("running_mean", "running_var") if self.type == "batch_norm" else ()
        return {f"{self.name}.{name}": self.in_shape[:1] for name in names}
