# Written by `make manifests` from configs/cpu.yaml.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: shoal
spec:
  serveConfigV2: |
    applications:
    - name: shoal
      import_path: shoal.cluster.app:build
      args:
        model: HuggingFaceTB/SmolLM2-135M-Instruct
        served_model_name: smollm
        device: cpu
        threads: '2'
        replicas: '1:2'
        max_model_len: '4096'
        kv_cache_tokens: '32768'
        drain_timeout: '1800'
