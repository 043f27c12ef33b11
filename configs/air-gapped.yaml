# shoal serve --config configs/air-gapped.yaml
# With no network, and k8s/overlays/air-gapped. After a change here, run `make manifests`.
model: /mnt/models/Qwen3-8B # on every node: hf download Qwen/Qwen3-8B --local-dir Qwen3-8B
served_model_name: Qwen/Qwen3-8B
device: nvidia
exact: true # the same answer after a failover too
replicas: "1:4" # on a host with fewer GPUs, add --replicas 1
max_model_len: 16384
kv_store_memory: 8GiB
drain_timeout: 1800 # the longest request, which a stop or an update waits for
