"""The models that are measured: each factory gives a model with random weights, and its arguments."""

from collections.abc import Callable
from functools import partial

import grouped_nets
import torch
import transformers as hf
from torch import Tensor, nn

Case = tuple[nn.Module, tuple[Tensor, ...]]


class _FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        results = self.model(x)
        return results if isinstance(results, Tensor) else results[0]


def _ready(model: nn.Module, x: Tensor) -> Case:
    norms = [part for part in model.modules() if isinstance(part, nn.BatchNorm2d)]
    if norms:
        # Statistics that fit the random weights, or the activations would fade to nothing.
        for norm in norms:
            norm.momentum = 1.0
        with torch.no_grad():
            model.train()(torch.randn(4, *x.shape[1:]))
    return _FirstOutput(model).eval(), (x,)


def _text(model: hf.PreTrainedModel, batch: int, tokens: int) -> Case:
    return _ready(model, torch.randint(model.config.vocab_size, (batch, tokens)))


def minilm(batch: int = 1, tokens: int = 128) -> Case:
    config = hf.BertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    )
    return _text(hf.BertModel(config, add_pooling_layer=False), batch, tokens)


def gpt2(tokens: int = 128) -> Case:
    return _text(hf.GPT2LMHeadModel(hf.GPT2Config(use_cache=False)), 1, tokens)


def vit_small() -> Case:
    config = hf.ViTConfig(hidden_size=384, num_attention_heads=6, intermediate_size=1536, num_labels=1000)
    return _ready(hf.ViTForImageClassification(config), torch.randn(1, 3, 224, 224))


def resnet18(batch: int = 1, size: int = 224) -> Case:
    config = hf.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    return _ready(hf.ResNetForImageClassification(config), torch.randn(batch, 3, size, size))


def mobilenet_v2() -> Case:
    config = hf.MobileNetV2Config(tf_padding=False, num_labels=1000)
    return _ready(hf.MobileNetV2ForImageClassification(config), torch.randn(1, 3, 224, 224))


def _resnet50() -> Case:
    return _ready(
        hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000)), torch.randn(1, 3, 200, 200)
    )


def _convnext() -> Case:
    config = hf.ConvNextConfig(hidden_sizes=[40, 80, 160, 320], depths=[2, 2, 6, 2], num_labels=1000)
    return _ready(hf.ConvNextForImageClassification(config), torch.randn(2, 3, 224, 224))


def _efficientnet() -> Case:
    config = hf.EfficientNetConfig(
        width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280, num_labels=1000
    )
    model = hf.EfficientNetForImageClassification(config)
    # The same mean, without a window that is larger than the image, which OpenVINO refuses.
    model.efficientnet.pooler = nn.AdaptiveAvgPool2d(1)
    for norm in (part for part in model.modules() if isinstance(part, nn.BatchNorm2d)):
        # transformers draws these scales near zero, and the activations would fade to subnormal numbers.
        nn.init.ones_(norm.weight)
    return _on_an_image(lambda: model)


def _regnet() -> Case:
    config = hf.RegNetConfig(
        depths=[1, 3, 6, 6], hidden_sizes=[48, 104, 208, 440], groups_width=8, num_labels=1000
    )
    return _on_an_image(lambda: hf.RegNetForImageClassification(config))


def _on_an_image(build: Callable[[], nn.Module]) -> Case:
    return _ready(build(), torch.randn(1, 3, 224, 224))


def llama_config(layers: int = 30) -> hf.LlamaConfig:
    """The shape of SmolLM2-135M."""
    return hf.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=layers,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
        use_cache=False,
    )


def _llama() -> Case:
    return _text(hf.LlamaModel(llama_config(layers=8)), 1, 77)


def _t5_encoder() -> Case:
    return _text(hf.T5EncoderModel(hf.T5Config()), 3, 45)


MODELS: dict[str, Callable[[], Case]] = {
    "MiniLM-L6": minilm,
    "GPT-2": gpt2,
    "ViT-S/16": vit_small,
    "ResNet-18": resnet18,
    "MobileNetV2": mobilenet_v2,
}

# Other architectures, batch sizes and odd dimensions, to show whether the suite's results carry over.
OTHER_MODELS: dict[str, Callable[[], Case]] = {
    "MiniLM-L6, 8 x 61 tokens": partial(minilm, 8, 61),
    "Llama, 8 layers, 77 tokens": _llama,
    "T5-small encoder, 3 x 45 tokens": _t5_encoder,
    "ResNet-50, 200 x 200": _resnet50,
    "ConvNeXt-Atto, batch 2": _convnext,
}

# Nets of depthwise and grouped convolutions, beside MobileNetV2 and ConvNeXt above.
GROUPED_MODELS: dict[str, Callable[[], Case]] = {
    "EfficientNet-B0": _efficientnet,
    "RegNetY-400MF": _regnet,
    "ShuffleNetV2": partial(_on_an_image, grouped_nets.shufflenet_v2),
    "ResNeXt-26": partial(_on_an_image, grouped_nets.resnext26),
}
