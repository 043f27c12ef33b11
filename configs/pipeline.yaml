# shoal serve --config configs/pipeline.yaml --address HEAD:6379
# For two hosts of eight 80 GB GPUs, and k8s/overlays/pipeline. After a change, run `make manifests`.
model: deepseek-ai/DeepSeek-V3.2
device: nvidia
exact: true # the same answer after a failover too
tp: 8 # within a host,
pp: 2 # so that only each step's hidden states cross the network
replicas: "1:2"
max_model_len: 131072
kv_store_memory: 8GiB
stall_timeout: 30
heartbeat_timeout: 5
failover_timeout: 1800 # requests wait for a replacement to read 690 GB
drain_timeout: 1800 # the longest request, which a stop or an update waits for
