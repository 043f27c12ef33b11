"""The decoder-only transformer."""

from torch import Tensor

from shoal.kernels import AttentionPattern, Batch, KVPages
from shoal.models.config import ModelConfig
from shoal.models.layers import LayerBuilder
from shoal.models.rope import rope_table


class Attention:
    def __init__(self, config: ModelConfig, build: LayerBuilder, name: str, rope: Tensor) -> None:
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        hidden, head_dim, bias = config.hidden_size, config.head_dim, config.attention_bias
        widths = {
            f"{name}.q_proj": heads * head_dim,
            f"{name}.k_proj": kv_heads * head_dim,
            f"{name}.v_proj": kv_heads * head_dim,
        }
        self.kernels = build.kernels
        self.qkv = build.linear(hidden, widths, bias=bias)
        self.output = build.linear(heads * head_dim, {f"{name}.o_proj": hidden}, bias=bias)
        self.rope = rope
        kv_head_of = [head // (heads // kv_heads) for head in range(heads)]
        self.pattern = AttentionPattern.of(kv_head_of, head_dim**-0.5, self.kernels.device)

    def __call__(self, x: Tensor, pages: KVPages, batch: Batch) -> Tensor:
        queries = self.kernels.rope_and_store(self.qkv(x), self.rope, pages, batch)
        return self.output(self.kernels.attention(queries, pages, self.pattern, batch))


class MLP:
    def __init__(self, config: ModelConfig, build: LayerBuilder, name: str) -> None:
        hidden, width, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        widths = {f"{name}.gate_proj": width, f"{name}.up_proj": width}
        self.kernels = build.kernels
        self.gate_up = build.linear(hidden, widths, bias=bias)
        self.down = build.linear(width, {f"{name}.down_proj": hidden}, bias=bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.kernels.swiglu(self.gate_up(x)))


class Block:
    def __init__(self, config: ModelConfig, build: LayerBuilder, name: str, rope: Tensor) -> None:
        hidden, epsilon = config.hidden_size, config.rms_norm_eps
        self.attention_norm = build.add_norm(f"{name}.input_layernorm", hidden, epsilon)
        self.attention = Attention(config, build, f"{name}.self_attn", rope)
        self.mlp_norm = build.add_norm(f"{name}.post_attention_layernorm", hidden, epsilon)
        self.mlp = MLP(config, build, f"{name}.mlp")

    def __call__(
        self, residual: Tensor, update: Tensor | None, pages: KVPages, batch: Batch
    ) -> Tensor:
        """Returns the MLP's output, which the next norm adds to the residual stream."""
        update = self.attention(self.attention_norm(residual, update), pages, batch)
        return self.mlp(self.mlp_norm(residual, update))


class Decoder:
    def __init__(self, config: ModelConfig, build: LayerBuilder, max_model_len: int) -> None:
        hidden, vocabulary = config.hidden_size, config.vocab_size
        rope = rope_table(config.rope_parameters, config.head_dim, max_model_len)
        rope = rope.to(build.kernels.device)
        self.config = config
        self.kernels = build.kernels
        self.embedding = build.linear(hidden, {"model.embed_tokens": vocabulary})
        self.blocks = [
            Block(config, build, f"model.layers.{index}", rope)
            for index in range(config.num_hidden_layers)
        ]
        self.norm = build.add_norm("model.norm", hidden, config.rms_norm_eps)
        tied = config.tie_word_embeddings
        self.head = self.embedding if tied else build.linear(hidden, {"lm_head": vocabulary})

    def new_cache(self, pages: int, page_size: int) -> list[KVPages]:
        kv_heads, head_dim = self.config.num_key_value_heads, self.config.head_dim
        return [self.kernels.new_pages(pages, kv_heads, page_size, head_dim) for _ in self.blocks]

    def __call__(self, batch: Batch, cache: list[KVPages]) -> Tensor:
        """Final hidden states, [tokens, hidden]. Pass the wanted rows on to `logits`."""
        residual = self.kernels.embed(batch.token_ids, self.embedding.weight)
        update = None
        for block, pages in zip(self.blocks, cache, strict=True):
            update = block(residual, update, pages, batch)
        return self.norm(residual, update)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.kernels.logits(hidden, self.head.weight)
