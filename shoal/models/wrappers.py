"""Checkpoints that wrap a text model together with towers for images or audio."""

from collections.abc import Mapping
from typing import NamedTuple

from shoal.models.keys import Keys


class Wrapper(NamedTuple):
    """What a wrapped checkpoint is like, where its files don't say."""

    text_type: str
    root: str  # of the text model's tensors, as published
    is_tied: bool
    sizes: Mapping[str, int] = {}  # that a text config leaves out, as they are its class's defaults


_LLAMA_SIZES = {"hidden_size": 4096, "intermediate_size": 11_008, "vocab_size": 32_000}
_LLAMA_SIZES |= {"num_attention_heads": 32, "num_hidden_layers": 32}

WRAPPERS = {
    "gemma3": Wrapper("gemma3_text", "language_model.model", True),
    "gemma4": Wrapper("gemma4_text", "model.language_model", True),
    **dict.fromkeys(
        ("idefics3", "smolvlm"), Wrapper("llama", "model.text_model", False, _LLAMA_SIZES)
    ),
    "kimi_k25": Wrapper("kimi_k2", "language_model.model", True),
    "mistral3": Wrapper("mistral", "language_model.model", True),
    **{
        name: Wrapper(f"{name}_text", "model.language_model", False)
        for name in ("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp")
    },
}
_TOWERS: tuple[str, ...] = ("visual", "vision_tower", "audio_tower", "embed_vision", "embed_audio")
_TOWERS += ("multi_modal_projector", "mm_projector", "vision_model", "connector")
TOWER_PREFIXES = tuple(f"{within}{tower}." for within in ("", "model.") for tower in _TOWERS)
# Of a clipped matmul in one of Gemma 4's towers. They may be infinite.
BOUNDS = ("input_min", "input_max", "output_min", "output_max")
# A nested config may list every default of transformers 4, and SmolVLM's has keys from training.
_INERT_KEYS = """
    add_cross_attention bad_words_ids begin_suppress_tokens chunk_size_feed_forward
    diversity_penalty do_sample early_stopping encoder_no_repeat_ngram_size id2label is_decoder
    is_encoder_decoder label2id length_penalty max_length min_length neftune_noise_alpha
    no_repeat_ngram_size num_beam_groups num_beams num_return_sequences output_attentions
    output_hidden_states output_scores perceiver_config pixel_shuffle_factor pruned_heads
    qk_layer_norms remove_invalid_values repetition_penalty return_dict return_dict_in_generate
    temperature tf_legacy_loss tie_encoder_decoder top_k top_p torchscript typical_p use_bfloat16
    use_resampler
"""


def text_keys(outer: Keys, wrapper: Wrapper) -> Keys:
    """The text model's keys. The others are for the towers, but for those that are taken here."""
    keys = outer.within("text_config")
    if not keys.raw:
        raise outer.error("text_config", "is missing")
    # If the checkpoint has a head of its own after all, that is used.
    is_tied = [each.read("tie_word_embeddings", bool, None) for each in (outer, keys)]
    keys.raw["tie_word_embeddings"] = wrapper.is_tied if is_tied == [None, None] else any(is_tied)
    keys.raw.setdefault("model_type", wrapper.text_type)
    keys.raw = {**wrapper.sizes, **keys.raw}
    keys.skip(*_INERT_KEYS.split())
    for name in ("quantization_config", "compression_config"):
        keys.raw[name] = outer.raw.get(name) or keys.raw.get(name)
    return keys
