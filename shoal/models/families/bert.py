"""BERT and XLM-RoBERTa: encoders, which embed or rerank."""

from dataclasses import replace

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from shoal.models.config import Encoder, ModelConfig
from shoal.models.family import Family
from shoal.models.keys import Keys
from shoal.models.layers.decoder_layer import LayerSpec, Norms
from shoal.models.layers.encoder import EncoderAttention, PostNormLayer
from shoal.models.layers.feed_forward import MLP

_TENSORS = {
    "embed_tokens": "embeddings.word_embeddings",
    "embed_positions": "embeddings.position_embeddings",
    "embed_types": "embeddings.token_type_embeddings",
    "embed_norm": "embeddings.LayerNorm",
    "layers": "encoder.layer",
    **{f"self_attn.{n[0]}_proj": f"attention.self.{n}" for n in ("query", "key", "value")},
    "self_attn.o_proj": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "mlp.up_proj": "intermediate.dense",
    "mlp.down_proj": "output.dense",
    "mlp_norm": "output.LayerNorm",
}
_ROBERTAS_HEAD = {"model.pooler.dense": "classifier.dense", "classifier": "classifier.out_proj"}
_OF_TRAINING = ("attention_probs_dropout_prob", "hidden_dropout_prob", "gradient_checkpointing")


def bert(keys: Keys, base: ModelConfig) -> ModelConfig:
    keys.skip(*_OF_TRAINING, "output_past")
    keys.choose("position_embedding_type", ("absolute",), "absolute")
    for name in ("is_decoder", "add_cross_attention"):
        keys.choose(name, (False,), False)
    return replace(
        base,
        encoder=Encoder(keys.read("type_vocab_size", PositiveInt, 2)),
        rms_norm_eps=keys.read("layer_norm_eps", PositiveFloat, 1e-12),
        activation="erf_gelu",
        mlp_bias=True,
        unused_prefixes=("model.embeddings.position_ids", "model.pooler.", "cls.", "lm_head."),
    )


def roberta(keys: Keys, base: ModelConfig) -> ModelConfig:
    config, padding = bert(keys, base), keys.read("pad_token_id", NonNegativeInt, 1)
    assert config.encoder
    return replace(config, encoder=replace(config.encoder, first_position=padding + 1))


def encoder_layers(keys: Keys, config: ModelConfig) -> list[LayerSpec]:
    norms = (Norms("attention_norm"), Norms("mlp_norm"))
    return [LayerSpec(EncoderAttention, MLP, *norms, PostNormLayer)] * config.num_hidden_layers


_BERT = Family(
    bert,
    activations=("gelu",),
    layers=encoder_layers,
    tensors=_TENSORS,
    defaults={"max_position_embeddings": 512},
    root="bert",
)
_ROBERTA = replace(_BERT, describe=roberta, tensors=_TENSORS | _ROBERTAS_HEAD, root="roberta")
FAMILIES = {"bert": _BERT, "roberta": _ROBERTA, "xlm-roberta": _ROBERTA}
