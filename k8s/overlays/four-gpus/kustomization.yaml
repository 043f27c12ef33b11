# Qwen3-30B-A3B, with four GPUs of one host for each replica.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base/service
components:
  - ../../components/gpu
  - ../../components/shared-cache
patches:
  - path: model.yaml
  - target: {kind: RayService}
    patch: |
      - {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/maxReplicas, value: 2}
      - op: replace
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
        value:
          requests: {cpu: "12", memory: 96Gi}
          limits: {cpu: "24", memory: 96Gi, nvidia.com/gpu: "4"}
