# The quick start: SmolLM2-135M on CPUs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base/service
patches:
  - path: model.yaml
  - target: {kind: RayService}
    patch: |
      # Here alone, the pods start without the Secret. The API then needs no key.
      - op: add
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/env/0/valueFrom/secretKeyRef/optional
        value: true
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/env/0/valueFrom/secretKeyRef/optional
        value: true
