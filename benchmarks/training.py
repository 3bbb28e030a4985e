"""Times a training step of MiniLM-L6 and of ResNet-18 against eager and Inductor, and measures its memory.

python benchmarks/training.py [WORKLOAD ...] [--against eager,inductor] [--seconds 5] [--memory]
"""

import argparse
import copy
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import fxkiln
from fxkiln._base import machine
from fxkiln._diagnose.bench.timing import Contestant, Timing, interleave

Trainer = Callable[[], Tensor]

_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    loss_fn: Callable[..., Tensor]
    batch: tuple[Tensor, ...]
    # From the parameters, and options that choose PyTorch's implementation.
    optimizer: Callable[..., torch.optim.Optimizer]


def minilm() -> Workload:
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
    config = BertConfig(**sizes, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    mask = (torch.arange(128) < torch.randint(96, 129, (8, 1))).long()
    return Workload(
        BertForSequenceClassification(config),
        lambda model, tokens, mask, labels: model(input_ids=tokens, attention_mask=mask, labels=labels).loss,
        (torch.randint(1, config.vocab_size, (8, 128)) * mask, mask, torch.randint(2, (8,))),
        lambda parameters, **options: torch.optim.AdamW(parameters, lr=2e-5, **options),
    )


def resnet18() -> Workload:
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    return Workload(
        ResNetForImageClassification(config),
        lambda model, images, labels: functional.cross_entropy(model(images).logits, labels),
        (torch.randn(8, 3, 224, 224), torch.randint(1000, (8,))),
        lambda parameters, **options: torch.optim.SGD(parameters, lr=1e-3, momentum=0.9, **options),
    )


WORKLOADS = {"minilm-step": minilm, "resnet18-step": resnet18}


def workload(name: str) -> Workload:
    torch.manual_seed(0)
    return WORKLOADS[name]()


def variants(work: Workload, against: Sequence[str]) -> list[str]:
    """Each peer with each of its settings that can be the fastest."""
    layouts = ["", " channels-last"] if work.batch[0].dim() == 4 else [""]
    optimizers = {"eager": [" fused", " foreach"], "inductor": [" fused", " compiled"]}
    return [peer + kind + layout for peer in against for kind in optimizers[peer] for layout in layouts]


def trainer(work: Workload, variant: str, model: nn.Module, threads: int) -> Trainer:
    """A function that takes one step on `model`. `variant` is "fxkiln" or one of `variants`."""
    batch = work.batch
    if variant == "fxkiln":
        step = fxkiln.compile_step(
            model, work.loss_fn, work.optimizer(model.parameters()), batch, threads=threads
        )
        return lambda: step(*batch)
    torch.set_num_threads(threads)
    if "channels-last" in variant:
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        batch = tuple(x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x for x in batch)
    optimizer = work.optimizer(model.parameters(), **{"fused" if "fused" in variant else "foreach": True})
    loss_fn = torch.compile(work.loss_fn) if "inductor" in variant else work.loss_fn
    update = torch.compile(optimizer.step) if "compiled" in variant else optimizer.step

    def train() -> Tensor:
        loss = loss_fn(model, *batch)
        loss.backward()
        update()
        optimizer.zero_grad()
        return loss.detach()

    return train


def contestants(name: str, against: Sequence[str], threads: int) -> dict[str, Contestant]:
    """Each trains a copy of its own, and has given eager's losses over three steps."""
    work = workload(name)
    reference = trainer(work, "eager foreach", copy.deepcopy(work.model), threads)
    wanted = torch.stack([reference() for _ in range(3)])
    found = {}
    for variant in ("fxkiln", *variants(work, against)):
        train = trainer(work, variant, copy.deepcopy(work.model), threads)
        losses = torch.stack([train() for _ in wanted])
        if not (losses - wanted).abs().max() <= _TOLERANCE * wanted.abs().max():
            raise SystemExit(f"{name}: {variant} gave the losses {losses.tolist()}, not {wanted.tolist()}")
        found[variant] = Contestant(train)
    return found


def peak_bytes(name: str, variant: str, threads: int) -> int:
    """The largest resident size, over three steps after the first, of a process that trains nothing else."""
    command = [sys.executable, __file__, name, f"--threads={threads}", f"--only-memory-of={variant}"]
    return int(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.split()[-1])


def _own_peak_bytes(name: str, variant: str, threads: int) -> int:
    work = workload(name)
    train = trainer(work, variant, work.model, threads)
    train()
    Path("/proc/self/clear_refs").write_text("5")  # Restarts the high-water mark.
    for _ in range(3):
        train()
    return machine.peak_resident_bytes()


def _report(name: str, timings: dict[str, Timing], options: Any) -> None:
    ours = timings["fxkiln"].median_seconds
    for variant, timing in timings.items():
        seconds = timing.median_seconds
        print(f"{name:14} {variant:32} {seconds * 1e3:8.1f} ms {seconds / ours:6.2f}x")
    if options.memory:
        eager = [variant for variant in timings if variant.startswith("eager fused")]
        for variant in ("fxkiln", *eager):
            print(f"{name:14} {variant:32} {peak_bytes(name, variant, options.threads) >> 20:8} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=" or ".join(WORKLOADS))
    parser.add_argument("--against", default="eager,inductor")
    parser.add_argument("--seconds", type=float, default=5.0, help="for each contestant")
    parser.add_argument("--threads", type=int, default=machine.core_count())
    parser.add_argument("--memory", action="store_true", help="also measure peak memory")
    parser.add_argument("--only-memory-of", help=argparse.SUPPRESS)
    options = parser.parse_args()
    against = options.against.split(",")
    if not set(options.workloads) <= set(WORKLOADS) or not set(against) <= {"eager", "inductor"}:
        parser.error(f"the workloads are {', '.join(WORKLOADS)}, and the peers eager and inductor")
    for name in options.workloads or WORKLOADS:
        if options.only_memory_of:
            print(_own_peak_bytes(name, options.only_memory_of, options.threads))
        else:
            _report(name, interleave(contestants(name, against, options.threads), options.seconds), options)


if __name__ == "__main__":
    main()
