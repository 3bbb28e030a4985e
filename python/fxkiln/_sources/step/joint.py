"""Traces the loss function and its backward pass into one graph of ATen calls."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._dispatch.python import enable_python_dispatcher
from torch._export.utils import _compiling_state_context
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, is_fake
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental import proxy_tensor
from torch.utils._python_dispatch import _disable_current_modes

from ..._base.errors import CaptureError
from ..._base.signature import Tree
from ..._decompose.aliasing import dense_strides
from ..._graph import trees
from ..live.checks import Checks
from ..live.failures import explaining
from ..live.fingerprints import digest_of_values
from ..live.flat_model import quietly
from ..live.python_state import PythonState, forgotten_state
from ..live.recurrences import tracing_packed_sequences
from ..live.stand_ins import traceable_layers
from .batch import Batch
from .modes import Calls, Origins, RepeatedDraws, Writes, assign, draws
from .substitutes import cumulative_batch_norms
from .tensors import Held, Inventory, tensor_attributes


@dataclass(frozen=True)
class Joint:
    """`graph` takes the batch's tensors, the gradient to start from, and then the state that it reads."""

    module: fx.GraphModule
    batch: list[fx.Node]
    seed: fx.Node
    state: dict[fx.Node, str]
    results: list[Any]
    result_tree: Tree
    gradients: dict[str, fx.Node]
    # The state that the model itself writes, such as batch norm's statistics.
    written: set[str]


def trace_joint(
    model: nn.Module,
    loss_fn: Any,
    batch: Batch,
    inventory: Inventory,
    trainable: Sequence[Held],
    autocast: torch.dtype | None,
    label: str,
) -> Joint:
    def trace() -> Joint:
        before = PythonState(roots)

        def attempt() -> Joint:
            before.restore()
            with explaining(label), inventory.tensors_restored(), _tracing_state():
                return _Trace(batch, inventory, trainable, label).run(model, loss_fn, autocast, checks)

        return checks.settled(attempt)

    roots, checks = {"": model, "loss_fn": loss_fn}, Checks()
    untouched = PythonState(roots)
    try:
        joint, after_one_call = trace(), PythonState(roots)
        untouched.unshare(_unregistered_tensors(joint, inventory).values())
        if not (suspects := untouched.restore() or untouched.iterators):
            return joint
        # What a call assigns may be a record or a cache, but not state that the next call uses.
        after_one_call.restore()
        with contextlib.suppress(CaptureError):
            if _fingerprint(trace(), inventory) == _fingerprint(joint, inventory):
                return joint
    finally:
        untouched.restore()
    raise forgotten_state(label, suspects)


def _unregistered_tensors(joint: Joint, inventory: Inventory) -> dict[fx.Node, Any]:
    """The constants of a trace, and what it reads besides parameters and buffers."""
    loose = {held.name: held.tensor for held in inventory.held if not held.registered}
    constants = {n: getattr(joint.module, n.target) for n in joint.module.graph.find_nodes(op="get_attr")}
    constants = {node: value for node, value in constants.items() if isinstance(value, Tensor)}
    return constants | {node: loose[name] for node, name in joint.state.items() if name in loose}


def _fingerprint(joint: Joint, inventory: Inventory) -> list[str]:
    """The same for two traces that differ only in the names of their nodes."""
    numbers = {node: [number] for number, node in enumerate(joint.module.graph.nodes)}
    tensors, lines = _unregistered_tensors(joint, inventory), []
    for node in numbers:
        target = tensors.get(node, node.target)
        operands = fx.map_arg((node.args, node.kwargs), numbers.__getitem__)
        lines.append(f"{digest_of_values(target) if isinstance(target, Tensor) else target} {operands}")
    return lines


@contextlib.contextmanager
def _tracing_state() -> Iterator[None]:
    with (
        quietly(),
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        # PyTorch 2.13 chooses these back ends by the batch size, which would then be constrained.
        torch.backends.mkldnn.flags(enabled=False),
        torch.backends.nnpack.flags(enabled=False),
        shape_config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
        _compiling_state_context(),
        tracing_packed_sequences(),
        traceable_layers(),
    ):
        yield


class _Trace:
    def __init__(self, batch: Batch, inventory: Inventory, trainable: Sequence[Held], label: str) -> None:
        self._batch = batch
        self._inventory = inventory
        self._trainable = trainable
        self._label = label
        self._fake_mode = FakeTensorMode(shape_env=batch.sizes.env, allow_non_fake_inputs=True)
        self._stand_ins: dict[Held, Tensor] = {}
        self._state: dict[fx.Node, str] = {}
        self._tracer: Any = None

    def run(self, model: nn.Module, loss_fn: Any, autocast: torch.dtype | None, checks: Checks) -> Joint:
        found: dict[str, Any] = {}
        writes = Writes()

        def joint(seed: Tensor, *tensors: Tensor) -> list[Any]:
            self._tracer = proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]
            origins = Origins(self._tracer.graph, self._label)
            self._install()
            attributes = [(module, tensor_attributes(module)) for module in self._inventory.modules]
            narrowed = torch.autocast("cpu", autocast) if autocast else contextlib.nullcontext()
            with writes, RepeatedDraws(), Calls(self._stand_in, origins):
                with narrowed, cumulative_batch_norms(self._inventory.modules), checks.guarding():
                    args, kwargs = self._batch.arguments(tensors)
                    leaves, found["tree"] = trees.flatten(loss_fn(model, *args, **kwargs))
                results = [leaf.detach().clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
                found["gradients"] = gradients = self._gradients(_checked_loss(leaves), seed)
            origins.move_to((self._label, 0, ""))
            with writes:
                self._keep_assignments(attributes)
            origins.mark()
            return [*results, *gradients.values()]

        examples = [self._blank([], torch.float32)]
        examples += [self._blank(shape, dtype) for shape, dtype in self._batch.symbolic_types]
        with self._fake_mode, enable_python_dispatcher():
            module = proxy_tensor.make_fx(
                joint, _disable_torch_fn_metadata_mode=True, _error_on_data_dependent_ops=False
            )(*examples)
        self._check_constants(module)
        _check_bodies(module)
        seed, *inputs = [
            node for node in module.graph.find_nodes(op="placeholder") if node not in self._state
        ]
        outputs: Any = module.graph.output_node().args[0]
        count = len(outputs) - len(found["gradients"])
        gradients = dict(zip(found["gradients"], outputs[count:], strict=True))
        written = {held.name for held, fake in self._stand_ins.items() if writes.include(fake)}
        results = list(outputs[:count])
        return Joint(module, inputs, seed, self._state, results, found["tree"], gradients, written)

    def _blank(self, shape: Any, dtype: torch.dtype) -> Tensor:
        """On the CPU wherever the real tensor is, so that the trace is the same for every device."""
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            meta = torch.empty_strided(shape, dense_strides(shape), dtype=dtype, device="meta")
            return FakeTensor(self._fake_mode, meta, torch.device("cpu"))

    def _stand_in(self, real: Tensor) -> Tensor:
        # Dynamo makes meta tensors of its own while it traces the body of a branch or a loop.
        if (
            is_fake(real)
            or (real.is_meta and not isinstance(real, nn.Parameter))
            or not self._inventory.can_hold(real)
        ):
            return real
        held = self._inventory.of(real)
        if held not in self._stand_ins:
            if real.grad_fn is not None:
                raise CaptureError(
                    f"the loss uses a tensor of shape {list(real.shape)} that was computed from parameters "
                    "beforehand\n  try: compute it inside the loss function, or detach it"
                )
            fake: Any = self._blank(real.shape, real.dtype)
            fake._is_param = isinstance(real, nn.Parameter)
            fake.requires_grad = real.requires_grad
            for hook in (real._backward_hooks or {}).values():
                fake.register_hook(hook)
            proxy = self._tracer.create_proxy("placeholder", f"state_{len(self._state)}", (), {})
            proxy_tensor.track_tensor_tree(fake, proxy, constant=None, tracer=self._tracer)
            self._stand_ins[held], self._state[proxy.node] = fake, held.name
        return self._stand_ins[held]

    def _install(self) -> None:
        """Custom autograd functions receive their tensors without any mode seeing them."""
        for held in self._inventory.held:
            for place, key in held.places:
                place[key] = self._stand_in(held.tensor)

    def _gradients(self, loss: Tensor, seed: Tensor) -> dict[str, Tensor]:
        leaves = [self._stand_in(held.tensor) for held in self._trainable]
        found = torch.autograd.grad(loss, leaves, seed.to(loss.dtype).view(loss.shape), allow_unused=True)
        gradients = {
            held.name: grad for held, grad in zip(self._trainable, found, strict=True) if grad is not None
        }
        if not gradients:
            raise CaptureError("the loss does not depend on any parameter of the optimiser")
        for name, gradient in gradients.items():
            if gradient.layout != torch.strided:
                raise CaptureError(f"{name} has a sparse gradient; build its layer with sparse=False")
        return gradients

    def _keep_assignments(self, attributes: list[tuple[nn.Module, dict[str, Tensor]]]) -> None:
        """`self.total = self.total + x` carries a value from one step to the next, as a write does."""
        assigned = [(held, place.get(key)) for held in self._inventory.held for place, key in held.places]
        read = {id(held.tensor): held for held in self._stand_ins}
        for module, before in attributes:
            for key, old in before.items():
                if id(old) in read and (new := module.__dict__.get(key)) is not old:
                    assigned.append((read[id(old)], new))
        changes = [(held, new) for held, new in assigned if new is not self._stand_ins[held]]
        for held, new in changes:
            if not isinstance(new, Tensor):
                raise CaptureError(f"the model replaces {held.name} by {type(new).__name__} as it runs")
        # A new value may be other state, which is about to change too.
        for held, new in [(held, self._stand_in(new).detach().clone()) for held, new in changes]:  # type: ignore[arg-type]
            assign(self._stand_ins[held], new)

    def _check_constants(self, module: fx.GraphModule) -> None:
        names = {id(held.tensor): held.name for held in self._inventory.held}
        for node in module.graph.find_nodes(op="get_attr"):
            if name := names.get(id(getattr(module, node.target))):
                raise CaptureError(f"{name} reaches an operation in a way that cannot be traced")


def _check_bodies(module: fx.GraphModule) -> None:
    """PyTorch's gradient of a branch or a loop computes its body again, and would draw other numbers."""
    for body in (
        each for each in module.modules() if each is not module and isinstance(each, fx.GraphModule)
    ):
        if any(is_fake(getattr(body, str(node.target))) for node in body.graph.find_nodes(op="get_attr")):
            raise CaptureError("a tensor reaches a branch or a loop in a way that cannot be traced")
        if any(draws(node.target) for node in body.graph.nodes):
            raise CaptureError("a step cannot draw random numbers inside a branch or a loop")


def _checked_loss(leaves: Sequence[Any]) -> Tensor:
    for leaf in leaves:
        if not isinstance(leaf, Tensor | bool | int | float | str | torch.SymInt | None):
            raise CaptureError(f"the loss function returns a {type(leaf).__name__}; return tensors only")
    loss = leaves[0] if leaves else None
    if not isinstance(loss, Tensor) or not loss.is_floating_point() or loss.numel() != 1:
        got = f"{loss.dtype} {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise CaptureError(
            f"the loss function must return a one-element real tensor first, and returns {got}"
        )
    if not loss.requires_grad:
        raise CaptureError("the loss does not depend on any parameter of the optimiser")
    return loss
