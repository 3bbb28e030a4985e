"""Language models of many families, from tiny configurations, and transformers' own tokens for them."""

import torch
import transformers as hf

VOCABULARY = 97
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "initializer_range": 0.3,
    # With tied ones, a random model repeats its last token whatever came before.
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
_WINDOWS = _LLAMA | {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = _LLAMA | {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_HALF = {"layers": 2, "attention_heads": 4, "ffn_dim": 48}
_BART = {f"{half}_{size}": value for half in ("encoder", "decoder") for size, value in _HALF.items()}
_BART |= {"init_std": 0.3, "decoder_start_token_id": 1}
_T5 = {"num_decoder_layers": 2, "d_kv": 8, "d_ff": 48, "decoder_start_token_id": 0, "initializer_factor": 3.0}
_MAMBA2 = {
    "mamba_n_heads": 8,
    "mamba_d_head": 8,
    "mamba_d_state": 8,
    "mamba_chunk_size": 8,
    "mamba_n_groups": 1,
}

FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": 6},
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "gemma": _LLAMA,
    "gemma2": _WINDOWS,
    "gemma3_text": _WINDOWS,
    "phi": {"intermediate_size": 48},
    "phi3": _LLAMA,
    "olmo2": _LLAMA,
    "cohere": _LLAMA,
    "granite": _LLAMA,
    "starcoder2": _LLAMA,
    "stablelm": _LLAMA,
    "gpt2": {},
    "gptj": {"rotary_dim": 4},
    "gpt_neox": {"intermediate_size": 48},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 6},
    "gpt_bigcode": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.3},
    "bloom": {},
    "falcon": {},
    "mpt": {"max_seq_len": 128},
    "mixtral": _EXPERTS | {"num_local_experts": 4},
    "qwen3_moe": _EXPERTS | {"num_experts": 4},
    "gpt_oss": _EXPERTS | _WINDOWS | {"num_local_experts": 4},
    "lfm2": _LLAMA | {"layer_types": ["conv", "full_attention"]},
    "mamba": {"state_size": 4},
    "mamba2": {"num_heads": 8, "head_dim": 8, "state_size": 8, "n_groups": 1, "chunk_size": 8},
    "falcon_h1": _LLAMA | _MAMBA2 | {"mamba_d_ssm": 64},
    "t5": _T5,
    "bart": _BART,
    "whisper": _BART
    | {
        "num_mel_bins": 8,
        "max_source_positions": 10,
        "max_target_positions": 128,
        "begin_suppress_tokens": None,
    },
}


def tiny(family, **more):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(family, **_COMMON | FAMILIES[family] | more)
    auto = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
    return (hf.AutoModelForSpeechSeq2Seq if family == "whisper" else auto).from_config(config).eval()


def prompts_for(model, lengths):
    random = torch.Generator().manual_seed(1)
    if model.main_input_name == "input_features":
        return [torch.randn(8, 20, generator=random) for _ in lengths]
    return [torch.randint(3, VOCABULARY, (length,), generator=random).tolist() for length in lengths]


def own_tokens(model, prompt, **options):
    """What `model.generate` writes, without the prompt or the decoder's first token."""
    if model.main_input_name == "input_features":
        return model.generate(prompt[None], **options)[0].tolist()
    ids = torch.tensor([prompt])
    whole = model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0].tolist()
    return whole[1 if model.config.is_encoder_decoder else len(prompt) :]
