"""Shape rules of the operations that take weights, indices or images."""

import torch

from ...._graph.specs import DTYPE_NAMES
from .rules import Call, rule
from .unknowns import Cell, Slot

_IMAGE_SIZE, _KERNEL_SIZE, _TABLE_ROWS = 32, 3, 1024


@rule("mm bmm addmm baddbmm matmul")
def _matmul(call: Call) -> None:
    solver = call.solver
    left, right = call.args[1:3] if "add" in call.name else call.args[:2]
    rank = 3 if "b" in call.name else 2
    if call.name == "matmul":
        if not call.guess and (left.dims is None or right.dims is None):
            return
        a = left.dims or solver.rank(left, max(len(call.out.dims or ()), 2))
        b = right.dims or solver.rank(right, 2)
        solver.equate(a[-1], b[-min(len(b), 2)])
        if len(b) == 2 or (len(a) == len(b) > 2 and call.guess):
            solver.shape(call.out, [*a[:-1], b[-1]])
            solver.shape(right, [*a[: len(b) - 2], *b[-2:]])
    else:
        *batch, rows, inner = solver.rank(left, rank)
        columns = solver.rank(right, rank)[-1]
        solver.shape(right, [*batch, inner, columns])
        solver.shape(call.out, [*batch, rows, columns])
    call.same_dtype(*call.args)
    if "add" in call.name and (call.guess or call.name == "addmm"):
        bias = call.args[0]
        solver.shape(bias, [columns] if call.name == "addmm" else call.out.dims or [])


@rule("linear")
def _linear(call: Call) -> None:
    solver, source, weight, bias = call.solver, call.args[0], call.arg(1, "weight"), call.arg(2, "bias")
    features, inner = solver.rank(weight, 2)
    call.same_dtype(source, weight, bias)
    if bias is not None:
        solver.shape(bias, [features])
    if ranked := source.dims or call.out.dims:
        solver.shape(source, [*ranked[:-1], inner])
        solver.shape(call.out, [*ranked[:-1], features])


@rule("embedding")
def _embedding(call: Call) -> None:
    table, indices = call.args[:2]
    if call.kwargs.get("indices_first"):
        table, indices = indices, table
    rows, width = call.solver.rank(table, 2)
    rows.root.default = _TABLE_ROWS
    call.solver.equate(indices.dtype, "i64")
    call.same_dtype(table)
    if indices.dims is not None or call.out.dims:
        leading = indices.dims if indices.dims is not None else (call.out.dims or [])[:-1]
        call.solver.shape(indices, leading)
        call.solver.shape(call.out, [*leading, width])


@rule("index _unsafe_index index_put")
def _index(call: Call) -> None:
    call.same_dtype(call.args[0])
    if not call.guess:
        return
    indices = [index for index in call.args[1] if index is not None]
    model = next((index for index in indices if index.dims is not None), None)
    for index in indices:
        call.solver.equate(index.dtype, "i64")
        if index.dims is None and model is not None:
            call.solver.equate(index.shape, model.shape)
        elif index.dims is None and call.out.dims is None:
            call.solver.rank(index, 1)


@rule("layer_norm native_layer_norm rms_norm")
def _layer_norm(call: Call) -> None:
    source, normalized = call.args[0], call.arg(1, "normalized_shape")
    call.same_shape(source)
    call.same_dtype(source)
    for operand in (call.arg(2, "weight"), call.arg(3, "bias")):
        if isinstance(operand, Slot):
            call.solver.shape(operand, normalized)
            call.same_dtype(operand if call.guess else None)
    for dim, size in zip(reversed(source.dims or []), reversed(normalized), strict=False):
        call.solver.equate(dim, size)


@rule(
    """batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training group_norm
    _native_batch_norm_legit_functional cudnn_batch_norm native_group_norm instance_norm"""
)
def _channel_norm(call: Call) -> None:
    source = call.args[0]
    call.same_shape(source)
    call.same_dtype(source)
    channels = source.dims[1] if source.dims else Cell()
    for operand in (*call.args[1:], *call.kwargs.values()):
        if isinstance(operand, Slot) and not operand.scalar:
            call.solver.shape(operand, [channels])


@rule("convolution _convolution conv1d conv2d conv3d convolution_backward")
def _convolution(call: Call) -> None:
    solver, args, out = call.solver, call.args, call.out
    if call.name == "convolution_backward":
        out, args = args[0], args[1:]
    source, weight = args[:2]
    bias = args[2] if len(args) > 2 else call.kwargs.get("bias")
    options = dict(zip(("stride", "padding", "dilation", "groups"), args[3:], strict=False)) | call.kwargs
    transposed = False
    if "convolution" in call.name:
        transposed, options["groups"] = args[6], args[8]
    spatial = len(args[3]) if "convolution" in call.name else int(call.name[4])
    if source.dims is not None and len(source.dims) != spatial + 2:
        return
    (batch, channels, *image), (first, second, *kernel), (_, filters, *result) = (
        solver.rank(slot, spatial + 2) for slot in (source, weight, out)
    )
    for slot in (weight, out):
        solver.equate(source.dtype, slot.dtype)
    solver.shape(out, [batch, filters, *result])
    batch.root.default = 1
    whole, grouped = (channels, filters) if transposed else (filters, channels)
    solver.equate(first, whole)
    groups = options.get("groups", 1)
    whole.root.default = grouped.root.default = groups if groups > 1 else None
    if groups == 1:
        solver.equate(second, grouped)
    elif second.value is not None:
        solver.equate(grouped, second.value * groups)
    elif grouped.value is not None:
        solver.equate(second, grouped.value // groups)
    if isinstance(bias, Slot):
        solver.shape(bias, [filters])
        solver.equate(bias.dtype, source.dtype)
    elif bias:
        solver.equate(filters, bias[0])
    for axis, (size, taps, produced) in enumerate(zip(image, kernel, result, strict=True)):
        stride, padding, dilation = (
            value[axis % len(value)] if isinstance(value := options.get(name, usual), list | tuple) else value
            for name, usual in (("stride", 1), ("padding", 0), ("dilation", 1))
        )
        size.root.default = _IMAGE_SIZE
        taps.root.default = (
            2 * padding // dilation + 1 if isinstance(padding, int) and padding else _KERNEL_SIZE
        )
        if size.value and taps.value and not transposed and isinstance(padding, int):
            solver.equate(
                produced, (size.value + 2 * padding - dilation * (taps.value - 1) - 1) // stride + 1
            )


@rule(
    """max_pool2d max_pool2d_with_indices avg_pool2d adaptive_avg_pool2d _adaptive_avg_pool2d
    upsample_nearest2d"""
)
def _pool(call: Call) -> None:
    call.same_dtype(call.args[0])
    if call.args[0].dims is not None or call.guess:
        batch, channels, *image = call.solver.rank(call.args[0], 4)
        call.solver.shape(
            call.out, [batch, channels, None, None] if len(call.args[0].dims) == 4 else [None] * 3
        )
        for size in image:
            size.root.default = _IMAGE_SIZE


@rule("cross_entropy cross_entropy_loss nll_loss nll_loss_forward")
def _class_loss(call: Call) -> None:
    scores, labels = call.args[:2]
    if call.guess and labels.dtype.value in (None, "i64"):
        call.solver.equate(labels.dtype, "i64")
        batch, _, *places = scores.dims or call.solver.rank(scores, len(labels.dims or [0]) + 1)
        call.solver.shape(labels, [batch, *places])


@rule("size sym_size")
def _size(call: Call) -> None:
    dims, axis = call.args[0].dims, call.arg(1, "dim")
    if dims is not None and call.out.scalar is not None and axis is not None:
        call.solver.equate(call.out.scalar, dims[axis])


@rule("quantize_per_tensor dequantize_per_tensor quantize_per_channel dequantize_per_channel")
def _quantisation(call: Call) -> None:
    solver, (source, scale, zero_point) = call.solver, call.args[:3]
    is_per_channel = call.name.endswith("channel")
    call.same_shape(source)
    codes, reals = (call.out, source) if call.name.startswith("quantize") else (source, call.out)
    solver.equate(codes.dtype, DTYPE_NAMES[call.arg(5 + is_per_channel, "dtype")])
    if reals is call.out:
        solver.equate(reals.dtype, DTYPE_NAMES[call.kwargs.get("out_dtype") or torch.float32])
    for operand, usual_dtype in ((scale, "f32"), (zero_point, "i64")):
        if not isinstance(operand, Slot) or operand.scalar:
            continue
        if is_per_channel and source.dims is not None:
            solver.shape(operand, [source.dims[call.args[3]]])
        if call.guess:
            solver.rank(operand, int(is_per_channel))
            solver.equate(operand.dtype, usual_dtype)
