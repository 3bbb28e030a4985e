"""Whether the work follows the data: a branch not taken, experts, and recurrent nets at any length."""

import argparse
import io
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.export import Dim

import fxkiln
from fxkiln._base import machine
from fxkiln._diagnose.bench.timing import Contestant, interleave

Calls = Mapping[str, Callable[[], Any]]

_TOKENS, _STEPS = 256, 2000


def _verified(got: Any, want: torch.Tensor) -> None:
    if (error := (torch.as_tensor(got) - want).abs().max() / want.abs().max()) > 1e-3:
        raise SystemExit(f"a result is off by {error:.1e} of its largest value")


def branches(arguments: argparse.Namespace) -> dict[str, Calls]:
    def heavy(x: torch.Tensor) -> torch.Tensor:
        for _ in range(8):
            x = (x @ x).tanh()
        return x

    def light(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    x, no, yes = torch.randn(512, 512) / 23, torch.tensor(False), torch.tensor(True)
    either = fxkiln.compile(
        lambda x, test: torch.cond(test, heavy, light, (x,)), (x, no), threads=arguments.threads
    )
    alone = fxkiln.compile(light, (x,), threads=arguments.threads)
    _verified(either(x, yes), heavy(x))
    _verified(either(x, no), light(x))
    calls = {
        "light branch": lambda: either(x, no),
        "light alone": lambda: alone(x),
        "heavy branch": lambda: either(x, yes),
    }
    return {"cond of x * 2 and eight products, 512 x 512": calls}


def experts(arguments: argparse.Namespace) -> dict[str, Calls]:
    import transformers

    def of_count(count: int) -> Calls:
        width = arguments.width
        config = transformers.MixtralConfig(
            hidden_size=width, intermediate_size=7 * width // 2, num_local_experts=count, num_hidden_layers=1,
            num_attention_heads=8, num_key_value_heads=2, vocab_size=8, use_cache=False,
        )  # fmt: skip
        model, x = transformers.MixtralModel(config).eval(), torch.randn(1, _TOKENS, width)
        run = fxkiln.compile(model, (), {"inputs_embeds": x}, threads=arguments.threads)
        _verified(run(inputs_embeds=x)[0], model(inputs_embeds=x)[0])
        return {
            f"{count} experts": lambda: run(inputs_embeds=x),
            f"eager, {count}": lambda: model(inputs_embeds=x),
        }

    return {f"Mixtral layer, width {arguments.width}, {_TOKENS} tokens": {**of_count(16), **of_count(4)}}


def recurrences(arguments: argparse.Namespace) -> dict[str, Calls]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = arguments.threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL

    def of_net(net: nn.RNNBase, batch: int) -> Calls:
        x, file = torch.randn(_STEPS, batch, net.input_size), io.BytesIO()
        run = fxkiln.compile(net, (x[:16],), dynamic_shapes=({0: Dim("steps")},), threads=arguments.threads)
        # The TorchScript exporter gives ONNX's own LSTM and GRU, with a dynamic length.
        torch.onnx.export(
            net, (x[:16],), file, input_names=["x"], dynamic_axes={"x": {0: "steps"}}, dynamo=False
        )  # type: ignore[arg-type]
        session, feed = onnxruntime.InferenceSession(file.getvalue(), options), {"x": x.numpy()}
        for got in (run(x), session.run(None, feed)):
            _verified(got[0], net(x)[0])
        return {
            "fxkiln": lambda: run(x),
            "eager": lambda: net(x),
            "ONNX Runtime": lambda: session.run(None, feed),
        }

    return {
        f"{kind.__name__}, 2 layers of {width}, batch {batch}, {_STEPS} steps": of_net(
            kind(width, width, 2).eval(), batch
        )
        for width, batch in (map(int, shape.split("x")) for shape in arguments.nets)
        for kind in (nn.LSTM, nn.GRU)
    }


def _cpu_seconds(call: Callable[[], Any]) -> float:
    start = time.process_time()
    call()
    return time.process_time() - start


def main() -> None:
    parts = {part.__name__: part for part in (branches, experts, recurrences)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    parser.add_argument("--threads", type=int, default=machine.core_count())
    parser.add_argument("--seconds", type=float, default=2, help="for each contestant")
    parser.add_argument("--width", type=int, default=512, help="of the Mixtral layer")
    parser.add_argument("--nets", nargs="+", default=["128x1", "256x1", "128x16"], metavar="WIDTHxBATCH")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with --threads 1")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    for part in arguments.only:
        for title, calls in parts[part](arguments).items():
            if arguments.cpu_time:
                times = {
                    name: statistics.median(_cpu_seconds(call) for _ in range(5))
                    for name, call in calls.items()
                }
            else:
                timings = interleave(
                    {name: Contestant(call) for name, call in calls.items()}, arguments.seconds
                )
                times = {name: timing.median_seconds for name, timing in timings.items()}
            print(
                f"{title}: {', '.join(f'{name} {seconds * 1e3:.2f} ms' for name, seconds in times.items())}",
                flush=True,
            )


if __name__ == "__main__":
    main()
