"""The ways in which a caller hands tensors to a module."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from fxkiln import Module
from fxkiln._diagnose.bench.subject import as_tensor

Place = Callable[[Any], Any]

HOST, DEVICE, TORCH_CUDA = "host tensors", "device tensors", "torch CUDA tensors on a busy stream"

_BUSY_CLOCKS = 10**7


def why_torch_lacks(device: str) -> str:
    """Empty if PyTorch can use the device, or for Vulkan a CUDA device, which is usually the same card."""
    if device == "cpu" or torch.cuda.is_available():
        return ""
    return f"PyTorch {torch.__version__} " + (
        "finds no GPU" if torch.version.cuda else "is built without CUDA"
    )


def torch_device(device: str) -> str:
    return "cuda" if device.startswith("vulkan") else device


def resident(module: Module, by_dlpack: bool) -> Place:
    """Puts a tensor on the device, as torch's where the two can share memory."""
    if by_dlpack or module.device == "cpu":
        return lambda value: as_tensor(value).to(module.device, copy=True)
    return module.to_device


@dataclass(frozen=True)
class Route:
    """`place` copies a tensor to where the call takes it from, and `run` runs a function that makes calls."""

    place: Place
    run: Callable[[Callable[[], Any]], Any] = lambda calls: calls()
    # Why it cannot be taken on this machine.
    obstacle: str = ""


def on_host(value: Any) -> Any:
    return as_tensor(value).clone()


def _on_another_thread(calls: Callable[[], Any]) -> Any:
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(calls).result()


def _by_dlpack(device: str) -> dict[str, Route]:
    def still_being_written(value: Any) -> Any:
        source = as_tensor(value).to(device)
        target = torch.zeros_like(source)
        torch.cuda._sleep(_BUSY_CLOCKS)
        return target.copy_(source)

    def strided(value: Any) -> Any:
        tensor = as_tensor(value).to(device)
        return torch.stack([tensor, tensor], -1)[..., 1]

    def on_another_stream(calls: Callable[[], Any]) -> Any:
        with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream(device)):
            results = calls()
        torch.cuda.synchronize(device)
        return results

    obstacle = why_torch_lacks(device)
    return {
        TORCH_CUDA: Route(still_being_written, on_another_stream, obstacle),
        "strided torch CUDA tensors on a second thread": Route(strided, _on_another_thread, obstacle),
    }


def routes(module: Module) -> dict[str, Route]:
    return {
        HOST: Route(on_host),
        DEVICE: Route(module.to_device),
        "a second thread": Route(on_host, _on_another_thread),
        **(_by_dlpack(module.device) if module.device.startswith("cuda") else {}),
    }
