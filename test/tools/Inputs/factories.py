"""Models for the tests of the command line."""

import torch
from torch import nn


def scale():
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.factor = nn.Parameter(torch.tensor([1.0, 2.0, 3.0]))

        def forward(self, x, count):
            count += 1
            return x * self.factor, x > 1

    print("a factory may print")
    return Scale(), (torch.ones(2, 3), torch.tensor(0)), ({0: torch.export.Dim("rows")}, None)


def classifier():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(11, 16), nn.Linear(16, 4)).eval(), {"input": torch.tensor([1, 10, 3])}


def half():
    torch.manual_seed(0)
    return nn.Linear(16, 4).half(), (torch.randn(3, 16).half(),)


def step():
    def descend(w, x):
        w -= 1e-3 * (x.T @ (x @ w))
        return w.sum()

    torch.manual_seed(0)
    return descend, (torch.randn(8, 8), torch.randn(4, 8))


def beyond_onnx():
    def gradient(grad, x, w):
        geometry = [2], [1], [1], False, [0], 1
        dx, dw, _ = torch.ops.aten.convolution_backward(grad, x, w, [0], *geometry, [True, True, False])
        steps = torch.ops.prims.iota(3, start=1, step=2, dtype=torch.int64, device="cpu", requires_grad=False)
        return dx, dw * steps, torch.ops.aten.copy(x, grad.sum())

    torch.manual_seed(0)
    return gradient, (torch.randn(2, 4, 4), torch.randn(2, 3, 8), torch.randn(4, 3, 3))


def unsupported():
    return lambda x: torch.linalg.eigvals(x), (torch.eye(3),)
