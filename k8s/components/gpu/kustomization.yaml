# A RayService's workers get one NVIDIA GPU each.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
images:
  - {name: shoal, newTag: cuda}
patches:
  - target: {kind: RayService}
    patch: |
      - {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/maxReplicas, value: 4}
      - op: replace
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
        value:
          requests: {cpu: "4", memory: 32Gi}
          limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/tolerations
        value: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      # /dev/shm holds Ray's object store, with the cold KV pages, and NCCL's buffers.
      - {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/rayStartParams/object-store-memory, value: "9663676416"}
      - {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/volumes/1/emptyDir/sizeLimit, value: 16Gi}
      # The head holds the pages that outlive their replica.
      - {op: replace, path: /spec/rayClusterConfig/headGroupSpec/rayStartParams/object-store-memory, value: "9663676416"}
      - {op: replace, path: /spec/rayClusterConfig/headGroupSpec/template/spec/volumes/1/emptyDir/sizeLimit, value: 10Gi}
      - op: replace
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/resources
        value:
          requests: {cpu: "1", memory: 13Gi}
          limits: {cpu: "2", memory: 13Gi}
