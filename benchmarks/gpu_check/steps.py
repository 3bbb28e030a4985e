"""Entries that are training steps: their models, how they are checked, and what their peers run."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import fxkiln
from fxkiln._diagnose.bench.timing import Contestant
from fxkiln._diagnose.compare import TOLERANCES, Comparison, Update, compare, compare_updates

from . import routes, trials
from .processes import Outcome

_CLASSES = 10
_STEPS_IN_A_TRIAL = 2


@dataclass(frozen=True)
class Training:
    """Only torch's own layers, so that the machine with the device can build the model again."""

    layers: Callable[[], list[nn.Module]]
    shape: tuple[int, ...]
    optimizer: Callable[..., torch.optim.Optimizer]

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return nn.Sequential(*self.layers())

    def batch(self, seed: int) -> tuple[Tensor, Tensor]:
        generator = torch.Generator().manual_seed(seed)
        x = torch.randn(self.shape, generator=generator)
        return x, torch.randint(_CLASSES, self.shape[:1], generator=generator)

    def save(self, path: Path, target: str, **options: Any) -> None:
        """With zeros for weights, which take no room in an archive."""
        model = self.model()
        for parameter in model.parameters():
            nn.init.zeros_(parameter)
        optimizer = self.optimizer(model.parameters())
        fxkiln.compile_step(model, _loss, optimizer, self.batch(0), target=target, **options).save(path)


def _loss(model: nn.Module, x: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(x), labels)


def _transformer(batch: int, tokens: int, width: int, depth: int) -> Training:
    def layers() -> list[nn.Module]:
        sizes = (width, width // 32, 4 * width)
        blocks = [nn.TransformerEncoderLayer(*sizes, 0.0, "gelu", batch_first=True) for _ in range(depth)]
        return [*blocks, nn.Flatten(), nn.Linear(tokens * width, _CLASSES)]

    # With a smaller eps, Adam turns the rounding noise of a gradient near zero into a whole step.
    return Training(layers, (batch, tokens, width), lambda p, **k: torch.optim.AdamW(p, 1e-3, eps=1e-3, **k))


def _convolutions() -> list[nn.Module]:
    def block(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.SiLU()]

    return [
        *block(3, 16, 1),
        *block(16, 32, 2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, _CLASSES),
    ]


STEPS = {
    "step_transformer": _transformer(2, 8, 32, 1),
    "step_convolution": Training(
        _convolutions, (4, 3, 12, 12), lambda p, **k: torch.optim.SGD(p, 0.05, momentum=0.9, **k)
    ),
}
LARGE = {"large_step_transformer": _transformer(8, 128, 256, 2)}


def _trainer(model: nn.Module, optimizer: torch.optim.Optimizer, loss: Any = _loss) -> Callable[..., Tensor]:
    def train(*batch: Tensor) -> Tensor:
        optimizer.zero_grad()
        value = loss(model, *batch)
        value.backward()
        optimizer.step()
        return value.detach()

    return train


class StepEntry:
    def __init__(self, stem: Path, device: str, name: str) -> None:
        self._training = (STEPS | LARGE)[name]
        self._step = fxkiln.load_step(stem.with_suffix(".vmfb"), device=device)
        self._step.load_state_dict(self._training.model().state_dict())
        self.module = self._step._module
        self.tolerance, self.seconds = TOLERANCES["f32"], 0.0

    def _beside_eager(self, route: routes.Route) -> list[Comparison]:
        """Takes one step, as does eager from the same state, so that rounding does not build up."""
        old, model = self._step.state_dict(), self._training.model()
        optimizer = self._training.optimizer(model.parameters())
        model.load_state_dict(old)
        optimizer.load_state_dict(self._step.optimizer_state_dict())
        batch = self._training.batch(self._step.batches)
        start = time.perf_counter()
        loss = route.run(lambda: self._step(*map(route.place, batch)))
        self.seconds = time.perf_counter() - start
        losses = compare("loss", loss, _trainer(model, optimizer)(*batch), self.tolerance)
        new, wanted = self._step.state_dict(), model.state_dict()
        updates = {f"update of {name}": Update(old[name], new[name], wanted[name]) for name in wanted}
        return [losses, *compare_updates(updates, self.tolerance)]

    def first_call(self) -> list[Comparison]:
        return self._beside_eager(routes.Route(routes.on_host))

    def later_calls(self, route: routes.Route) -> list[Comparison]:
        return [each for _ in range(_STEPS_IN_A_TRIAL) for each in self._beside_eager(route)]

    def check(self, is_large: bool) -> Iterator[Outcome]:
        return trials.check(self, {})

    def contestant(self, by_dlpack: bool) -> Contestant:
        batch = [routes.resident(self.module, by_dlpack)(tensor) for tensor in self._training.batch(0)]
        return Contestant(lambda: self._step(*batch))

    def peer(self, place: str, prepare: Callable[[Any], Any]) -> tuple[Callable[[], Any], list[Comparison]]:
        """A step by torch with its fused optimiser, and how its first loss compares with the CPU's."""
        model, batch = self._training.model(), self._training.batch(0)
        want = _loss(model, *batch).detach()
        model, placed = model.to(place), [tensor.to(place) for tensor in batch]
        train = _trainer(model, self._training.optimizer(model.parameters(), fused=True), prepare(_loss))
        return lambda: train(*placed), [compare("loss", train(*placed), want, self.tolerance)]
