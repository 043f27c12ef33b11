# shoal serve --config configs/one-gpu.yaml
# For a GPU of 24 GB or more, and k8s/overlays/one-gpu. After a change here, run `make manifests`.
model: Qwen/Qwen3-8B
device: nvidia # named, since a cluster may have no GPU worker yet
exact: true # the same answer after a failover too
replicas: "1:4" # on a host with fewer GPUs, add --replicas 1
max_model_len: 16384 # 2.3 GiB of KV pages, beside 15.3 GiB of weights
kv_store_memory: 8GiB
drain_timeout: 1800 # the longest request, which a stop or an update waits for
