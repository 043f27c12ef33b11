# Qwen3-8B, with long prompts on replicas of their own. Both pools draw on one group of workers.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../one-gpu
patches:
  - path: model.yaml
  - target: {kind: RayService}
    patch: |
      - {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/minReplicas, value: 2}
      - {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/maxReplicas, value: 6}
