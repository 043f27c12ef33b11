# Written by `make manifests` from configs/air-gapped.yaml.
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
        model: /mnt/models/Qwen3-8B
        served_model_name: Qwen/Qwen3-8B
        device: nvidia
        exact: 'true'
        replicas: '1:4'
        max_model_len: '16384'
        kv_store_memory: 8GiB
        drain_timeout: '1800'
