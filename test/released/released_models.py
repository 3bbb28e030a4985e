"""The models behind the files in Inputs, which release 0.1.0 wrote by running this script.

Those files stand for what users have on disk, so they are never written again. A later format gets a
folder of its own: `python released_models.py FOLDER`.
"""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.export import Dim

import fxkiln
from fxkiln import _stages

TARGETS = {"cpu": "cpu:x86-64", "cuda": "cuda:sm_80", "vulkan": "vulkan:llvmpipe"}
WORDS, WIDTH = 11, 8
STEPS_TAKEN = 3
STEP_OPTIONS = {"max_grad_norm": 0.5, "accumulate": 2}
EXTRA = {"epoch": 1, "files": ["a", "b"]}


def values(*shape, phase=0):
    """Irregular numbers that depend on no random generator."""
    return (torch.arange(torch.Size(shape).numel()).double().square() + phase).sin().float().view(shape)


def filled(model):
    for phase, parameter in enumerate(model.parameters()):
        parameter.data = values(*parameter.shape, phase=phase) / 2
    return model


class Tagger(nn.Module):
    """Has tied weights, a constant, state, and two entry points."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(WORDS, WIDTH)
        self.head = nn.Linear(WIDTH, WORDS)
        self.head.weight = self.table.weight
        self.register_buffer("scale", torch.linspace(1, 2, WIDTH), persistent=False)
        self.register_buffer("total", torch.zeros(WIDTH))

    def forward(self, words):
        vectors = self.table(words) * self.scale
        self.total += vectors.mean(0)
        return {"scores": self.head(vectors).softmax(-1), "count": words.shape[0]}

    def shift(self, rows):
        rows += self.total
        return rows.half()


class _Shifter(Tagger):
    forward = Tagger.shift


def words(count):
    return torch.arange(count) * 7 % WORDS


def classifier():
    model = filled(nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)))
    return model, torch.optim.AdamW(model.parameters(), lr=0.05, weight_decay=0.1)


def loss_fn(model, x, labels):
    return nn.functional.cross_entropy(model(x), labels)


def batch(number):
    rows = 5 + number % 2
    return values(rows, 4, phase=number), (torch.arange(rows) + number) % 3


def write(folder):
    graphs = {
        "main": fxkiln.capture(filled(Tagger()), (words(5),), dynamic_shapes=({0: Dim("n", max=9000)},)),
        "shift": fxkiln.capture(filled(_Shifter()), (values(3, WIDTH),), dynamic_shapes=({0: Dim("rows")},)),
    }
    for name, target in TARGETS.items():
        _stages.lower(graphs, target).compile().save(folder / f"tagger_{name}.vmfb")

    model, optimizer = classifier()
    step = fxkiln.compile_step(model, loss_fn, optimizer, batch(0), target=TARGETS["cpu"], **STEP_OPTIONS)
    for number in range(STEPS_TAKEN):
        step(*batch(number))
    step.save(folder / "step.vmfb")
    step.save_checkpoint(folder / "checkpoint.irpa", extra=EXTRA)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
