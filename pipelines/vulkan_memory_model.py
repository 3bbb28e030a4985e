"""Finishes SPIR-V that uses cooperative matrices or dot products, between two runs of IREE.

The first need Vulkan's own memory model, and IREE 3.14 always writes GLSL's. It also writes the oldest
version of SPIR-V that has the instructions, while only from 1.6 on is every subgroup sure to be full.
"""

from typing import Any

from iree.compiler import ir

_MODEL = "#spirv.memory_model<Vulkan>"
_ORDERED_BY_BARRIERS = "#spirv.memory_access<NonPrivatePointer>"
_BARRIER = "#spirv.memory_semantics<AcquireRelease|WorkgroupMemory|MakeAvailable|MakeVisible>"
_ACCESSES = {
    "spirv.Load": "memory_access",
    "spirv.Store": "memory_access",
    "spirv.KHR.CooperativeMatrixLoad": "memory_operand",
    "spirv.KHR.CooperativeMatrixStore": "memory_operand",
}


def upgrade(module: ir.Module) -> None:
    for kernel in _outermost(module.operation, "spirv.module"):
        capabilities, extensions = _needs(kernel)
        # It is part of SPIR-V from 1.5 on, and to name it would need a device extension that IREE leaves off.
        extensions = [name for name in extensions if not name.endswith("physical_storage_buffer")]
        # Every entry point is written as it must be from 1.4 on, whatever version its instructions need.
        version = "v1.6" if "DotProduct" in capabilities else "v1.5"
        if "CooperativeMatrixKHR" in capabilities:
            _change_memory_model(kernel)
            # IREE does not notice that a thread asks for its subgroup's number, which needs the second.
            version, capabilities = "v1.6", sorted({*capabilities, "VulkanMemoryModel", "GroupNonUniform"})
        needs = f"#spirv.vce<{version}, [{', '.join(capabilities)}], [{', '.join(extensions)}]>"
        kernel.attributes["vce_triple"] = ir.Attribute.parse(needs)


def _outermost(op: Any, name: str) -> list[Any]:
    found = []

    def visit(each: Any) -> Any:
        if each.name == name:
            found.append(each)
        return ir.WalkResult.SKIP if each.name == name else ir.WalkResult.ADVANCE

    op.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found


def _needs(kernel: Any) -> list[list[str]]:
    """The bindings show this attribute only as text: #spirv.vce<VERSION, [CAPABILITIES], [EXTENSIONS]>."""
    lists = str(kernel.attributes["vce_triple"]).split("[")[1:]
    return [text.partition("]")[0].replace(",", " ").split() for text in lists]


def _change_memory_model(kernel: Any) -> None:
    """There, a barrier orders only the accesses that ask for it. These kernels share nothing else."""
    kernel.attributes["memory_model"] = ir.Attribute.parse(_MODEL)
    ordered, barrier = ir.Attribute.parse(_ORDERED_BY_BARRIERS), ir.Attribute.parse(_BARRIER)

    def visit(op: Any) -> Any:
        if op.name in _ACCESSES and str(op.operands[0].type).endswith("Workgroup>"):
            op.attributes[_ACCESSES[op.name]] = ordered
        elif op.name == "spirv.ControlBarrier":
            op.attributes["memory_semantics"] = barrier
        return ir.WalkResult.ADVANCE

    kernel.walk(visit)
