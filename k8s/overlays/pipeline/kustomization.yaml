# DeepSeek-V3.2, with a pipeline stage on each of a replica's two hosts.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../multi-host
patches:
  - path: model.yaml
