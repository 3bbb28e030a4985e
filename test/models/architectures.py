"""The architectures that sweep.py builds, and the calls that it makes of each."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from tiny_models import SIDE

# For each of the two calls, its batch and its length.
SIZES = ((2, 11), (3, 18))


# Each of these gives the keyword arguments of a call, as pairs of a value and the names of its leading axes.


def text(config, batch, length):
    lengths = torch.tensor([length, length - 3, 5][:batch])[:, None]
    return {
        "input_ids": (torch.randint(3, 90, (batch, length)), "batch length"),
        "attention_mask": ((torch.arange(length) < lengths).long(), "batch length"),
    }


def words(config, batch, length):
    return {"input_ids": text(config, batch, length)["input_ids"]}


def short_text(config, batch, length):
    """For a model that loops over its length in Python, so that any trace fixes it."""
    return {name: (value[:, :4], "batch") for name, (value, _) in text(config, batch, length).items()}


def _target(batch, length):
    return {"decoder_input_ids": (torch.randint(3, 90, (batch, length - 4)), "batch target")}


def translation(config, batch, length):
    return text(config, batch, length) | _target(batch, length)


def images(config, batch, length, side=SIDE):
    return {"pixel_values": (torch.randn(batch, 3, side, side), "batch")}


def videos(config, batch, length):
    return {"pixel_values": (torch.randn(batch, config.num_frames, 3, SIDE, SIDE), "batch")}


def waves(config, batch, length, channels=()):
    axes = "batch channel length" if channels else "batch length"
    return {"input_values": (torch.randn(batch, *channels, 40 * length), axes)}


def features(config, batch, length, name="input_features", width=16):
    return {name: (torch.randn(batch, 4 * length, width), "batch length")}


def spectrograms(config, batch, length):
    return {"input_values": (torch.randn(batch, config.max_length, config.num_mel_bins), "batch")}


def speech(config, batch, length):
    frames = torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions)
    return {"input_features": (frames, "batch")} | _target(batch, length)


def series(config, batch, length):
    return {"past_values": (torch.randn(batch, config.context_length, config.num_input_channels), "batch")}


def captions(config, batch, length):
    return text(config, batch, length) | images(config, batch, length)


def prompts(config, batch, length, slots=16):
    """Text in which each row has `slots` places for its image's patches."""
    call = captions(config, batch, length + slots)
    call["input_ids"][0][:, 1 : 1 + slots] = config.image_token_id
    call["attention_mask"][0][:, : 1 + slots] = 1
    return call


def both(*makers):
    return lambda *given: {name: value for make in makers for name, value in make(*given).items()}


@dataclass(frozen=True)
class Architecture:
    group: str
    head: str
    call: Callable
    settings: dict = field(default_factory=dict)


ARCHITECTURES = {}


def _add(group, head, call, names="", **with_settings):
    for name, settings in ({name: {} for name in names.split()} | with_settings).items():
        ARCHITECTURES[name] = Architecture(group, head, call, settings)


_CAUSAL, _BARE, _CLASSES = "AutoModelForCausalLM", "AutoModel", "AutoModelForImageClassification"

_add(
    "text", "AutoModelForMaskedLM", text,
    """albert bert convbert deberta deberta-v2 distilbert electra luke
    modernbert mpnet nystromformer roberta roformer xlm""",
    big_bird={"attention_type": "original_full"},
    esm={"vocab_size": 128, "position_embedding_type": "rotary", "pad_token_id": 1,
         "mask_token_id": 2, "token_dropout": True},
    longformer={"attention_window": 4},
    mobilebert={"intra_bottleneck_size": 16, "num_feedforward_networks": 2},
    squeezebert={},
)  # fmt: skip
_add("text", "AutoModelForMaskedLM", words, "fnet")
_add("text", _BARE, text, "xlnet", funnel={"block_sizes": [1, 1], "architectures": ["FunnelModel"]})
_add(
    "text", _CAUSAL, text,
    """bloom codegen cohere ctrl diffllama falcon gemma2 gemma3_text gpt2 gpt_bigcode gpt_neox
    gptj llama minicpm3 mistral mpt olmo2 openai-gpt opt phi phi3 qwen2 qwen3
    starcoder2 xglm""",
    gpt_neo={"num_layers": 2, "attention_types": [[["global", "local"], 1]]},
)  # fmt: skip
_add("text", "AutoModelForSeq2SeqLM", translation, "bart longt5 m2m_100 pegasus t5 t5gemma")
_add(
    "experts", _CAUSAL, text,
    """deepseek_v3 ernie4_5_moe glm4_moe gpt_oss granitemoe jetmoe llama4_text mixtral phimoe qwen2_moe
    qwen3_moe""",
    deepseek_v2={"num_experts_per_tok": 2},
)  # fmt: skip
_add(
    "experts", "AutoModelForSeq2SeqLM", translation,
    switch_transformers={"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
)  # fmt: skip
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8}
_add(
    "state spaces", _CAUSAL, short_text, "falcon_mamba mamba minimax",
    jamba={"num_hidden_layers": 2, "attn_layer_period": 2, "attn_layer_offset": 1},
    recurrent_gemma={"num_hidden_layers": 2, "block_types": ["recurrent", "attention"]},
    rwkv={"num_hidden_layers": 2},
)  # fmt: skip
_add(
    "state spaces", _CAUSAL, text, "qwen3_next",
    bamba=_MAMBA | {"num_hidden_layers": 2, "attn_layer_indices": [1]},
    falcon_h1=_MAMBA | {"mamba_d_ssm": 64},
    lfm2={"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    mamba2={"num_heads": 8},
)  # fmt: skip

_STAGES = {"depths": [1, 1], "hidden_sizes": [16, 32]}
_TWO = {"out_features": None, "out_indices": None}
_SWIN = _TWO | {"depths": [2, 1], "num_heads": [2, 4], "embed_dim": 16, "window_size": 4, "patch_size": 2}
_PYRAMID = _STAGES | {
    "num_encoder_blocks": 2, "num_attention_heads": [1, 2], "sr_ratios": [2, 1], "patch_sizes": [7, 3],
    "strides": [4, 2], "mlp_ratios": [2, 2],
}  # fmt: skip
_RESNET = _STAGES | {"embedding_size": 8, "out_features": ["stage2"], "out_indices": [2]}
_add(
    "vision", _CLASSES, images, "vit",
    beit=_TWO | {"use_relative_position_bias": True},
    bit=_STAGES | _TWO | {"num_groups": 2},
    convnext=_STAGES | _TWO | {"num_stages": 2, "patch_size": 4},
    convnextv2=_STAGES | _TWO | {"num_stages": 2, "patch_size": 4},
    dinov2=_TWO,
    focalnet=_STAGES | _TWO | {"embed_dim": 16, "patch_size": 4},
    mobilenet_v1={"depth_multiplier": 0.25},
    poolformer=_PYRAMID,
    pvt_v2=_PYRAMID | _TWO,
    regnet=_STAGES | {"groups_width": 8},
    resnet=_RESNET,
    segformer=_PYRAMID,
    swin=_SWIN,
    swinv2=_SWIN,
)  # fmt: skip
_add(
    "vision",
    _BARE,
    images,
    "deit pixtral",
    dinov3_vit=_TWO,
    vitdet=_TWO | {"pretrain_image_size": 32, "use_relative_position_embeddings": True},
)
_add("vision", _BARE, videos, timesformer={"num_frames": 2}, videomae={"num_frames": 4})
_add("vision", "AutoModelForDepthEstimation", images, glpn=_PYRAMID | {"decoder_hidden_size": 16})
_DETR = {"backbone_config": {"model_type": "resnet", **_RESNET}}
_add(
    "vision", "AutoModelForObjectDetection", images,
    yolos={"image_size": [32, 48], "num_detection_tokens": 5},
    detr=_DETR, conditional_detr=_DETR,
    deformable_detr=_DETR | {"num_feature_levels": 1, "decoder_layers": 2},
)  # fmt: skip

_WAVES = {"vocab_size": 32, "conv_dim": [16, 16], "conv_stride": [5, 4], "conv_kernel": [10, 4]}
_add(
    "audio", "AutoModelForCTC", waves,
    **dict.fromkeys(["hubert", "sew", "wav2vec2", "wav2vec2-conformer", "wavlm"], _WAVES),
)  # fmt: skip
_add("audio", _BARE, features, "parakeet_encoder", **{"wav2vec2-bert": {"feature_projection_input_dim": 16}})
_add("audio", _BARE, spectrograms, **{"audio-spectrogram-transformer": {"max_length": 40}})
_add("audio", "AutoModelForSpeechSeq2Seq", speech, whisper={"max_source_positions": 20})
_add(
    "audio",
    "AutoModelForSpeechSeq2Seq",
    both(features, lambda _, *size: _target(*size)),
    speech_to_text={"input_feat_per_channel": 16, "conv_channels": 16},
)
_add(
    "audio", _BARE, partial(waves, channels=[1]),
    encodec={"num_filters": 4, "upsampling_ratios": [5, 4], "codebook_size": 16,
             "target_bandwidths": [12.0], "num_lstm_layers": 1},
    dac={"encoder_hidden_size": 4, "decoder_hidden_size": 8, "downsampling_ratios": [4],
         "n_codebooks": 2, "codebook_size": 16},
)  # fmt: skip
_add("time series", _BARE, series, patchtst={"patch_length": 4, "patch_stride": 4}, patchtsmixer={})

_add(
    "multimodal",
    _BARE,
    captions,
    "blip chinese_clip clip clipseg siglip",
    owlvit={"text_config": {"max_position_embeddings": 32}},
)
_add("multimodal", "GitForCausalLM", captions, "git")
_LLAVA = {"vision_config": {"num_hidden_layers": 2}}
_add(
    "multimodal",
    "AutoModelForImageTextToText",
    prompts,
    llava=_LLAVA,
    paligemma={"vision_config": {"projection_dim": 32}, "projection_dim": 32},
)
_add(
    "multimodal",
    "AutoModelForImageTextToText",
    partial(prompts, slots=4),
    gemma3={"mm_tokens_per_image": 4},
    aya_vision={"alignment_intermediate_size": 32},
    internvl={"vision_config": {"image_size": [32, 32], "patch_size": [8, 8]}},
)
