# shoal batch --config configs/batch.yaml --input FILE --output FILE
# A batch job, and k8s/overlays/batch. After a change here, run `make manifests`.
model: HuggingFaceTB/SmolLM2-135M-Instruct
input: /mnt/data/prompts.jsonl
output: /mnt/data/answers.jsonl # a retry continues from the parts beside it
chat: true
max_tokens: 128
device: cpu
threads: 2 # a worker's cores, so that each replica gets a worker
replicas: 2
kv_cache_tokens: 32768
