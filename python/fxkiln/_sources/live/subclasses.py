"""Weights that are tensor subclasses, such as torchao's, as the plain tensors inside them."""

from torch import Tensor, fx
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from ..._base.errors import CaptureError


def open_subclasses(graph: fx.Graph, tensors: dict[str, Tensor], constants: set[str]) -> None:
    """Changes all three. The tensor `qdata` of the weight `fc.weight` becomes `fc.weight.qdata`."""
    pending = [node for node in graph.find_nodes(op="get_attr") if node.target in tensors]
    parts: dict[str, fx.Node] = {}
    for node in pending:
        if not is_traceable_wrapper_subclass(whole := tensors[node.target]):
            continue
        del tensors[node.target]
        for user in list(node.users):
            if str(user.target) != "export.access_subclass_inner_tensor.default":
                raise CaptureError(
                    f"the weight {node.target} is a {type(whole).__name__}, which {user.target} takes whole\n"
                    "  try: torch.export.export(model, args).run_decompositions()"
                )
            name = f"{node.target}.{user.args[1]}"
            if name not in parts:
                with graph.inserting_before(node):
                    parts[name] = graph.create_node("get_attr", name, name=f"{node.name}_{user.args[1]}")
                tensors[name] = getattr(whole, user.args[1])
                constants.update([name] if node.target in constants else [])
                pending.append(parts[name])
            user.replace_all_uses_with(parts[name])
            graph.erase_node(user)
        graph.erase_node(node)
