"""The closed set of ATen operations that kernels are generated from.

The front end decomposes everything else into these. Names are spelled as FX prints them.
"""


def _aten(names: str) -> frozenset[str]:
    return frozenset(f"aten.{name if '.' in name else name + '.default'}" for name in names.split())


# as_strided is defined on a 1-D operand only: values have no strides of their own.
VIEWS = _aten(
    """view reshape _unsafe_view permute t transpose.int expand slice.Tensor select.int squeeze
    squeeze.dim squeeze.dims unsqueeze clone alias detach flip roll unfold as_strided cat
    constant_pad_nd slice_scatter select_scatter"""
)

CREATION = _aten("full scalar_tensor lift_fresh_copy") | {"prims.iota.default"}

# Operands broadcast and promote as in eager, and any of them may be a Python or symbolic scalar.
POINTWISE = _aten(
    """abs neg sign reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos
    atan sinh cosh tanh asinh acosh atanh erf erfc sigmoid relu silu gelu floor ceil round trunc
    isnan isinf signbit logical_not bitwise_not atan2 maximum minimum logical_and logical_or
    logical_xor clamp where.self view.dtype
    add.Tensor add.Scalar sub.Tensor sub.Scalar mul.Tensor mul.Scalar div.Tensor div.Scalar
    div.Tensor_mode div.Scalar_mode remainder.Tensor remainder.Scalar fmod.Tensor fmod.Scalar
    pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar
    eq.Tensor eq.Scalar ne.Tensor ne.Scalar lt.Tensor lt.Scalar le.Tensor le.Scalar
    gt.Tensor gt.Scalar ge.Tensor ge.Scalar
    bitwise_and.Tensor bitwise_and.Scalar bitwise_or.Tensor bitwise_or.Scalar
    bitwise_xor.Tensor bitwise_xor.Scalar bitwise_left_shift.Tensor bitwise_right_shift.Tensor
    bitwise_left_shift.Tensor_Scalar bitwise_right_shift.Tensor_Scalar"""
) | {"prims.convert_element_type.default"}

# view.dtype keeps the element size. sort.stable returns values and indices.
REDUCTIONS = _aten(
    """sum.dim_IntList mean.dim amax amin prod.dim_int argmax argmin var_mean.correction _softmax
    _safe_softmax native_layer_norm cumsum cumprod cummax cummin logcumsumexp sort.stable"""
) | {"fxkiln.reduce_segments.default"}

# Indices are integer tensors, not masks. scatter_reduce needs include_self and is not "mean".
INDEXING = _aten(
    """embedding index.Tensor index_select gather index_put scatter.src scatter_add
    scatter_reduce.two _assert_async.msg"""
) | {"fxkiln.gather_clamped.default"}

# convolution has one to three spatial dimensions and is not transposed.
CONTRACTIONS = _aten("mm bmm addmm baddbmm convolution") | {"fxkiln.grouped_mm.default"}

# The length of a transform is a product of these primes.
TRANSFORMS = frozenset({"fxkiln.fourier.default"})
FOURIER_PRIMES, LONGEST_FOURIER = (2, 3, 5, 7, 11, 13), 4096

SYMBOLIC = frozenset({"fxkiln.size.default", "fxkiln.real.default"})

PRIMITIVES = VIEWS | CREATION | POINTWISE | REDUCTIONS | INDEXING | CONTRACTIONS | TRANSFORMS | SYMBOLIC
