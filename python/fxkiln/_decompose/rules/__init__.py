"""Rules that rewrite ATen operations into primitives. Importing a module adds its rules to the table.

An operation with no rule here goes to PyTorch's own decomposition, if it has one.
"""

from . import (  # noqa: F401
    attention,
    contractions,
    convolution,
    creation,
    gradients,
    grouped,
    incomplete_gamma,
    indexing,
    interpolation,
    linalg,
    movement,
    normalization,
    pointwise,
    polynomials,
    pooling,
    prims,
    quantised,
    random,
    recurrent,
    reductions,
    resampling,
    segments,
    selection,
    special,
    spectral,
    views,
)
