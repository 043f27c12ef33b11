# Written by `make manifests` from configs/split-prefill.yaml.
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
        model: Qwen/Qwen3-8B
        device: nvidia
        exact: 'true'
        replicas: '1:4'
        prefill_replicas: '1:2'
        prefill_threshold: '2048'
        max_model_len: '16384'
        kv_store_memory: 8GiB
        drain_timeout: '1800'
