"""PyTorch's ops where MindSpore has none, or one that differs in value or in gradient.

Ports copy this source, so it uses MindSpore, NumPy and the standard library alone. What depends only on
shapes and settings is a cached `constexpr`, which jit calls instead of compiling it. A first axis of -1 keeps
the batch size out of an exported file.
"""

from stepmark.backends.mindspore.equivalents import (
    norms,
    pointwise,
    pooling,
    primitives,
    products,
    recurrent,
    slicing,
)

# Each uses only those before it.
MODULES = (primitives, pointwise, slicing, products, pooling, norms, recurrent)
NAMES = {name: value for each in MODULES for name, value in vars(each).items() if not name.startswith("_")}
