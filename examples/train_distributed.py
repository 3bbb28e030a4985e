"""Trains a small network on several processes, with the whole step compiled by fxkiln.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/train_distributed.py [--save model.pt]

Each rank takes its share of every batch, and the ranks average their gradients.
"""

import argparse
import os

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

import fxkiln


def network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 1))


def batches():
    generator = torch.Generator().manual_seed(1)
    for _ in range(20):
        x = torch.randn(48, 8, generator=generator)
        yield x, x.sin().sum(1, keepdim=True)


def loss_fn(model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return nn.functional.mse_loss(model(x), y)


def optimizer_for(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def train_whole_steps(model: nn.Module, rank: int, ranks: int) -> float:
    shares = [(x.chunk(ranks)[rank], y.chunk(ranks)[rank]) for x, y in batches()]
    step = fxkiln.compile_step(model, loss_fn, optimizer_for(model), shares[0], distributed=True)
    for share in shares:
        loss = step(*share)
    return loss.item()


def train(model: nn.Module, rank: int = 0, ranks: int = 1) -> float:
    optimizer = optimizer_for(model)
    for x, y in batches():
        loss = loss_fn(model, x.chunk(ranks)[rank], y.chunk(ranks)[rank])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--save", help="where rank 0 writes the model's state dict")
    parser.add_argument("--backend", action="store_true", help="use torch.compile and an ordinary loop")
    options = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start this with torchrun")
    distributed.init_process_group("gloo")
    model, rank, ranks = network(), distributed.get_rank(), distributed.get_world_size()
    if options.backend:
        loss = train(torch.compile(DistributedDataParallel(model), backend="fxkiln"), rank, ranks)
    else:
        loss = train_whole_steps(model, rank, ranks)
    print(f"rank {rank}: last loss {loss:.4f}")
    if rank == 0 and options.save:
        torch.save(model.state_dict(), options.save)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
