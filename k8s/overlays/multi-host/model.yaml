# Written by `make manifests` from configs/multi-host.yaml.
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
        model: deepseek-ai/DeepSeek-V3
        device: nvidia
        exact: 'true'
        tp: '16'
        replicas: '1:2'
        max_model_len: '32768'
        kv_store_memory: 8GiB
        stall_timeout: '30'
        heartbeat_timeout: '5'
        failover_timeout: '1800'
        drain_timeout: '1800'
