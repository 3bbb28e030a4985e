"""Seeded random functions, and each of PyTorch's ways to print one."""

import contextlib
import io
import random
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

ROWS, COLUMNS = 4, 6

# Each step maps two 4x6 tensors and a 6x6 one to a 4x6 tensor, and prints some kind of literal.
STEPS = (
    lambda a, b, w: a + b,
    lambda a, b, w: 4 * a - b / 3,
    lambda a, b, w: -a * 1e-05 + b,
    lambda a, b, w: a @ w,
    lambda a, b, w: torch.tanh(a).pow(2),
    lambda a, b, w: F.gelu(a, approximate="tanh"),
    lambda a, b, w: F.linear(a, w, b[0]),
    lambda a, b, w: F.softmax(a.masked_fill(b > 2.5, float("-inf")).clamp(min=-9.0), dim=-1),
    lambda a, b, w: F.layer_norm(a, (COLUMNS,), w[1], w[2]),
    lambda a, b, w: torch.cat([a[:, :2], b[..., 2:]], dim=1),
    lambda a, b, w: a.reshape(2, -1, 3).permute(2, 0, 1).reshape(ROWS, COLUMNS),
    lambda a, b, w: torch.where(a < b, a, b.neg()),
    lambda a, b, w: a - a.mean(dim=1, keepdim=True),
    lambda a, b, w: a * torch.max(b, 0)[0][None],
    lambda a, b, w: (a.to(torch.float64) + 0.25).to(torch.float32),
    lambda a, b, w: torch.einsum("ij,jk->ik", a, w),
    lambda a, b, w: a.clone().add_(b, alpha=2).relu_(),
    lambda a, b, w: a.T.contiguous().T + torch.ones_like(b, dtype=torch.float32, device="cpu"),
    lambda a, b, w: torch.div(a, 2, rounding_mode="floor") * 0 + torch.split(b, 2)[1].repeat(2, 1),
)


class RandomModel(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        rng = random.Random(seed)
        self.plan = [(rng.choice(STEPS), rng.randrange(2 + count)) for count in range(rng.randint(3, 7))]

    def forward(self, x, y, w):
        values = [x + w[:ROWS], y * 2]
        for step, other in self.plan:
            values.append(step(values[-1], values[other], w))
        return values[-1], values[0].sum()


def random_arguments(seed):
    generator = torch.Generator().manual_seed(seed)
    return tuple(torch.randn(rows, COLUMNS, generator=generator) for rows in (ROWS, ROWS, COLUMNS))


@dataclass
class Printed:
    text: str
    # The position among the model's arguments of each argument of the dump.
    order: tuple = (0, 1, 2)
    shapes: dict = field(default_factory=dict)


def captured(print_it):
    with contextlib.redirect_stdout(io.StringIO()) as stream:
        print_it()
    return stream.getvalue()


def aten(model, args):
    return make_fx(model, tracing_mode="fake")(*args)


def dynamo(model, args, dynamic=False):
    """Dynamo's graph, and its inputs."""
    found = []

    def backend(module, inputs):
        found.append((module, list(inputs)))
        return module.forward

    torch._dynamo.reset()
    torch.compile(model, backend=backend, fullgraph=True, dynamic=dynamic)(*args)
    return found[0]


def _readable(**options):
    return lambda model, args: Printed(aten(model, args).print_readable(print_output=False, **options))


def _shapeless(trace, show):
    def printer(model, args):
        module = trace(model, args)
        names = [node.target for node in module.graph.find_nodes(op="placeholder")]
        return Printed(show(module), shapes={n: tuple(a.shape) for n, a in zip(names, args, strict=True)})

    return printer


def _from_dynamo(show):
    def printer(model, args):
        module, inputs = dynamo(model, args)
        order = tuple(next(i for i, arg in enumerate(args) if arg is given) for given in inputs)
        return Printed(show(module, inputs), order)

    return printer


def _after_aot(model, args):
    from torch._dynamo.repro.after_aot import save_graph_repro

    stream = io.StringIO()
    save_graph_repro(stream, aten(model, args), list(args), "inductor", stable_output=True)
    return Printed(stream.getvalue())


def _after_dynamo(module, inputs):
    from torch._dynamo.repro.after_dynamo import generate_dynamo_fx_repro_string

    return generate_dynamo_fx_repro_string(module, inputs, "inductor", stable_output=True)


def _mlir(**options):
    def printer(model, args):
        from torch_mlir import fx

        return Printed(fx.export_and_import(model, *args).operation.get_asm(**options))

    return printer


def _symbolic(model, args):
    return torch.fx.symbolic_trace(model)


def _table(module):
    return captured(module.graph.print_tabular)


PRINTERS = {
    "readable": _readable(),
    "readable_strides_colour": _readable(include_stride=True, include_device=True, colored=True),
    "readable_expanded": _readable(expanded_def=True),
    "dynamo": _from_dynamo(lambda module, _: module.print_readable(print_output=False, include_stride=True)),
    "repro_after_aot": _after_aot,
    "repro_after_dynamo": _from_dynamo(_after_dynamo),
    "exported": lambda model, args: Printed(str(torch.export.export(model, args))),
    "exported_module": lambda model, args: Printed(
        torch.export.export(model, args).module().print_readable(print_output=False)
    ),
    "aten_code": _shapeless(aten, lambda module: module.code),
    "aten_listing": _shapeless(aten, lambda module: str(module.graph)),
    "aten_table": _shapeless(aten, _table),
    "torch_module": _shapeless(_symbolic, str),
    "torch_listing": _shapeless(_symbolic, lambda module: str(module.graph)),
    "torch_table": _shapeless(_symbolic, _table),
    "mlir": _mlir(),
    "mlir_generic_locations": _mlir(print_generic_op_form=True, enable_debug_info=True),
}
