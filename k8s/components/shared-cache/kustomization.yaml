# A RayService's pods share one Hugging Face cache, so that a new worker downloads nothing.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - claim.yaml
patches:
  - target: {kind: RayService}
    patch: |
      - op: replace
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/volumes/0
        value: {name: cache, persistentVolumeClaim: {claimName: shoal-cache}}
      - op: replace
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/volumes/0
        value: {name: cache, persistentVolumeClaim: {claimName: shoal-cache}}
