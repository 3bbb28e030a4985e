"""Builds any architecture of transformers small, by shrinking its default configuration."""

import dataclasses

import torch
import transformers as hf

WORDS, WIDTH, SIDE = 128, 32, 32
_MOST_LAYERS = 3

_DEPTHS = """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers
    num_encoder_layers depth"""
_SMALL = {
    0: "first_k_dense_replace num_dense_layers num_nextn_predict_layers num_kv_shared_layers",
    1: f"{_DEPTHS} n_group topk_group n_groups mamba_n_groups n_shared_experts",
    2: """num_key_value_heads num_kv_heads num_experts_per_tok moe_topk moe_k top_k_experts
        linear_num_key_heads num_conv_pos_embedding_groups""",
    4: """num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads
        encoder_num_attention_heads decoder_num_attention_heads encoder_num_key_value_heads
        decoder_num_key_value_heads num_local_experts num_experts n_routed_experts moe_num_experts rotary_dim
        linear_num_value_heads""",
    6: "sliding_window num_queries window_size",
    8: """head_dim d_kv d_head kv_channels qk_rope_head_dim qk_nope_head_dim v_head_dim state_size
        mamba_d_state ssm_state_size linear_key_head_dim linear_value_head_dim chunk_size mamba_chunk_size
        attention_chunk_size patch_size num_conv_pos_embeddings""",
    16: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size kv_lora_rank
        q_lora_rank projection_dim num_mel_bins""",
    WIDTH: """hidden_size d_model n_embd dim emb_dim embed_dim embedding_size embedding_dim pooler_hidden_size
        word_embed_proj_dim input_embedding_size output_embedding_size lru_width attention_hidden_size
        output_hidden_size projection_size""",
    48: """intermediate_size ffn_dim d_ff n_inner d_inner dff encoder_ffn_dim decoder_ffn_dim hidden_dim
        ffn_hidden_size intermediate_size_mlp""",
    WORDS: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size entity_vocab_size",
}
_SIZES = {key: size for size, keys in _SMALL.items() for key in keys.split()} | {"image_size": SIDE}


def _settings(config):
    return {
        field.name: vars(config)[field.name]
        for field in dataclasses.fields(config)
        if field.name in vars(config)
    }


def _layers(settings):
    """Of the settings that list each layer's kind, one layer of each kind."""
    depth = next((settings[key] for key in _DEPTHS.split() if isinstance(settings.get(key), int)), 0)
    lists = {k: v for k, v in settings.items() if isinstance(v, list) and len(v) == depth and "layer" in k}
    kinds = list(dict.fromkeys(zip(*(map(str, each) for each in lists.values()), strict=True)))
    rows = [tuple(str(each[n]) for each in lists.values()) for n in range(depth)]
    kept = [rows.index(kind) for kind in kinds[:_MOST_LAYERS]]
    depths = {key: len(kept) for key in _DEPTHS.split() if kept and settings.get(key) == depth}
    return depths | {key: [each[n] for n in kept] for key, each in lists.items()}


def _shrunk(config, overrides):
    """The arguments that make a small configuration like `config`."""
    settings, changes = _settings(config), {}
    for key, value in settings.items():
        if isinstance(value, hf.PreTrainedConfig) and "model_type" in overrides.get(key, {}):
            changes[key] = overrides[key]
        elif isinstance(value, hf.PreTrainedConfig):
            usual = _settings(type(value)())
            own = {k: v for k, v in _settings(value).items() if v != usual.get(k) and k != "stage_names"}
            changes[key] = own | _shrunk(value, overrides.get(key, {})) | {"model_type": value.model_type}
        elif type(value) is int and value > 0 and key in _SIZES:
            changes[key] = min(value, _SIZES[key])
        elif type(value) is int and value >= WORDS and key.endswith(("_token_id", "_token_index")):
            changes[key] = WORDS - 1 - len([k for k in changes if "_token_" in k])
    if "num_key_value_heads" in changes and settings["num_key_value_heads"] == config.num_attention_heads:
        changes["num_key_value_heads"] = _SIZES["num_attention_heads"]
    plain = {k: v for k, v in overrides.items() if not isinstance(settings.get(k), hf.PreTrainedConfig)}
    return changes | _layers(settings) | plain


def build(name, head, overrides):
    """With weights large enough for every layer to show in the result. The model has never been called."""
    kind = hf.CONFIG_MAPPING[name]
    config = kind(**_shrunk(kind(), overrides))
    torch.manual_seed(0)
    loader = getattr(hf, head)
    model = (loader.from_config(config) if head.startswith("Auto") else loader(config)).eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.is_floating_point() and weight.numel():
                spread = min(0.1, weight[0].numel() ** -0.5) if weight.dim() else 0.1
                weight += spread * torch.randn_like(weight)
    return model
