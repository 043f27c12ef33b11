apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../cluster
  - job.yaml
  - network-policy.yaml
patches:
  - target: {kind: RayCluster}
    patch: |
      - {op: replace, path: /spec/headGroupSpec/template/metadata/labels, value: {app.kubernetes.io/instance: shoal-batch}}
      - {op: replace, path: /spec/workerGroupSpecs/0/template/metadata/labels, value: {app.kubernetes.io/instance: shoal-batch}}
      # A job has no API, and so no key.
      - {op: test, path: /spec/headGroupSpec/template/spec/containers/0/env/0/name, value: SHOAL_API_KEY}
      - {op: remove, path: /spec/headGroupSpec/template/spec/containers/0/env/0}
      - {op: remove, path: /spec/workerGroupSpecs/0/template/spec/containers/0/env/0}
      # The head must leave a lost node before KubeRay gives up asking it, which isn't retried.
      - op: add
        path: /spec/headGroupSpec/template/spec/tolerations
        value:
          - {key: node.kubernetes.io/not-ready, effect: NoExecute, operator: Exists, tolerationSeconds: 30}
          - {key: node.kubernetes.io/unreachable, effect: NoExecute, operator: Exists, tolerationSeconds: 30}
      # Only the head reads and writes the files, and this volume outlives each attempt's cluster.
      - op: add
        path: /spec/headGroupSpec/template/spec/volumes/-
        value: {name: data, persistentVolumeClaim: {claimName: shoal-batch}}
      - op: add
        path: /spec/headGroupSpec/template/spec/containers/0/volumeMounts/-
        value: {name: data, mountPath: /mnt/data}
replacements:
  - source: {kind: RayCluster, fieldPath: spec}
    targets:
      - select: {kind: RayJob}
        fieldPaths: [spec.rayClusterSpec]
  - source: {kind: RayCluster, fieldPath: spec.headGroupSpec.template.spec.securityContext}
    targets:
      - select: {kind: RayJob}
        fieldPaths: [spec.submitterPodTemplate.spec.securityContext]
  - source: {kind: RayCluster, fieldPath: spec.autoscalerOptions.securityContext}
    targets:
      - select: {kind: RayJob}
        fieldPaths: [spec.submitterPodTemplate.spec.containers.0.securityContext]
