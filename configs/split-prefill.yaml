# shoal serve --config configs/split-prefill.yaml --address HEAD:6379
# For GPUs of 24 GB or more, and k8s/overlays/split-prefill. After a change, run `make manifests`.
model: Qwen/Qwen3-8B
device: nvidia
exact: true # the same answer wherever its prompt runs, and after a failover
replicas: "1:4"
prefill_replicas: "1:2"
prefill_threshold: 2048 # a shorter prompt takes half of one step
max_model_len: 16384
kv_store_memory: 8GiB
drain_timeout: 1800 # the longest request, which a stop or an update waits for
