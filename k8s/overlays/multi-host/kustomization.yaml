# DeepSeek-V3, with two hosts of eight GPUs for each replica.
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
      - {op: add, path: /spec/rayClusterConfig/workerGroupSpecs/0/numOfHosts, value: 2}
      - {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/maxReplicas, value: 2}
      # Add your fabric's RDMA devices to these limits. Without them, NCCL uses TCP.
      - op: replace
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
        value:
          requests: {cpu: "32", memory: 512Gi}
          limits: {cpu: "64", memory: 512Gi, nvidia.com/gpu: "8"}
      - {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/volumes/1/emptyDir/sizeLimit, value: 32Gi}
  - target: {kind: PersistentVolumeClaim}
    patch: |
      - {op: replace, path: /spec/resources/requests/storage, value: 800Gi}
  - target: {kind: PodDisruptionBudget, name: shoal-model}
    patch: |
      # A budget doesn't count a replica's second host, which is never Ready, and once met would
      # let them all go together. So this one is never met: delete these pods by hand.
      - {op: replace, path: /spec/minAvailable, value: 3}
