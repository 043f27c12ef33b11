# shoal serve --config configs/multi-host.yaml --address HEAD:6379
# For sixteen GPUs of 80 GB, and k8s/overlays/multi-host. After a change, run `make manifests`.
model: deepseek-ai/DeepSeek-V3
device: nvidia
exact: true # the same answer after a failover too
tp: 16 # docs/parallelism.md has other shapes
replicas: "1:2"
max_model_len: 32768
kv_store_memory: 8GiB
stall_timeout: 30
heartbeat_timeout: 5
failover_timeout: 1800 # requests wait for a replacement to read 690 GB
drain_timeout: 1800 # the longest request, which a stop or an update waits for
