# Qwen3-8B, with one GPU for each replica.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base/service
components:
  - ../../components/gpu
  - ../../components/shared-cache
patches:
  - path: model.yaml
