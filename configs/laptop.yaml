# shoal serve --config configs/laptop.yaml
# One person's chat server, in little memory. docs/options.md lists every key.
model: HuggingFaceTB/SmolLM2-135M-Instruct
served_model_name: smollm

max_model_len: 4096
kv_cache_tokens: 8192 # 180 MiB for this model
max_num_seqs: 8
