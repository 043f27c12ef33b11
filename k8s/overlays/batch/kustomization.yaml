# A batch job on CPUs. Its input and output are in your claim shoal-batch, at /mnt/data.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base/job
patches:
  - path: model.yaml
