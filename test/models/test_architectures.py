"""Hugging Face architectures, built small from their configurations, match eager with no change."""

import pytest
import torch
import transformers as hf
from pretrained import BATCH, padded_text, tensors
from torch.export import Dim

import fxkiln

TEXT = {"vocab_size": 97, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
CONFIGS = {
    "bert": (hf.BertModel, hf.BertConfig(**TEXT, intermediate_size=48)),
    "bloom": (hf.BloomForCausalLM, hf.BloomConfig(**TEXT)),
    "llama": (hf.LlamaForCausalLM, hf.LlamaConfig(**TEXT, intermediate_size=48, num_key_value_heads=2)),
    "swin": (
        hf.SwinForImageClassification,
        hf.SwinConfig(
            image_size=32, patch_size=2, embed_dim=16, depths=[2, 1], num_heads=[2, 4], window_size=4
        ),
    ),
    "mobilenet_v2": (
        hf.MobileNetV2ForImageClassification,
        hf.MobileNetV2Config(image_size=32, depth_multiplier=0.25, num_labels=7),
    ),
}


def build(name):
    """With weights large enough, and statistics real enough, for every layer to show in the result."""
    kind, config = CONFIGS[name]
    torch.manual_seed(0)
    model = kind(config).requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    if norms := [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]:
        for norm in norms:
            norm.momentum = 1.0
        model.train()(torch.randn(16, 3, 32, 32))
    return model.eval()


def check(name, assert_close, target):
    model = build(name)
    if model.main_input_name == "input_ids":
        calls = [padded_text(model.config, *size) for size in ((2, 9), (1, 1), (3, 20))]
        shapes = [{0: BATCH, 1: Dim("length", max=512)}] * 2
    else:
        calls, shapes = [{"pixel_values": torch.randn(2, 3, 32, 32)} for _ in range(3)], None
    module = fxkiln.compile(model, (), calls[0], dynamic_shapes=shapes, target=target)
    for call in calls:
        got, want = module(**call), model(**call)
        assert type(got) is type(want)
        assert got.keys() == want.keys()
        assert_close(tensors(got), tensors(want), tol=1e-3)


@pytest.mark.parametrize("name", CONFIGS)
def test_matches_eager(name, assert_close):
    check(name, assert_close, "cpu")


@pytest.mark.parametrize(
    ("name", "arch"),
    [
        *(pytest.param(name, "sm_90", marks=pytest.mark.slow) for name in CONFIGS),
        ("llama", "sm_75"),
        ("bert", "sm_120"),
    ],
)
def test_on_cuda(name, arch, assert_close, cuda_as, declared_bounds):
    check(name, assert_close, cuda_as(arch))
