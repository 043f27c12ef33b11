# Written by `make manifests` from configs/batch.yaml.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: shoal-batch
spec:
  entrypoint: shoal batch HuggingFaceTB/SmolLM2-135M-Instruct --input=/mnt/data/prompts.jsonl --output=/mnt/data/answers.jsonl
    --chat --max-tokens=128 --device=cpu --threads=2 --replicas=2 --kv-cache-tokens=32768
