"""Prints one small model in several of PyTorch's formats: python examples/print_dumps.py"""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

WIDTH, HIDDEN = 64, 256


def mlp_block(x, norm_weight, norm_bias, up_weight, up_bias, down_weight, down_bias):
    hidden = F.layer_norm(x, (WIDTH,), norm_weight, norm_bias)
    hidden = F.gelu(F.linear(hidden, up_weight, up_bias))
    return (x + F.linear(hidden, down_weight, down_bias),)


class MlpBlock(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.LayerNorm(WIDTH)
        self.up = torch.nn.Linear(WIDTH, HIDDEN)
        self.down = torch.nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        return mlp_block(x, *self.parameters())[0]


def main():
    model, x = MlpBlock(), torch.randn(32, WIDTH)
    traced = make_fx(mlp_block, tracing_mode="fake")(x, *(weight.detach() for weight in model.parameters()))
    exported = torch.export.export(model, (x,), dynamic_shapes={"x": {0: torch.export.Dim("rows", max=4096)}})
    for node in exported.graph.nodes:
        node.meta.pop("stack_trace", None)  # It would name this machine's paths.
    dumps = {
        "mlp_block.txt": traced.print_readable(print_output=False),
        "mlp_block_exported.txt": str(exported),
        "mlp_block_listing.txt": str(make_fx(model)(x).graph),
    }
    for name, text in dumps.items():
        Path(__file__).with_name(name).write_text(text.rstrip() + "\n")


if __name__ == "__main__":
    main()
