# Written by `make manifests` from configs/four-gpus.yaml.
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
        model: Qwen/Qwen3-30B-A3B
        device: nvidia
        exact: 'true'
        tp: '2'
        ep: '2'
        redundant_experts: '8'
        replicas: '1:2'
        max_model_len: '32768'
        kv_store_memory: 8GiB
        drain_timeout: '1800'
