apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../cluster
  - service.yaml
  - network-policy.yaml
  - disruption-budgets.yaml
patches:
  - target: {kind: RayCluster}
    patch: |
      # A worker has a proxy only while it holds a replica, and only then may it get traffic.
      - op: replace
        path: /spec/workerGroupSpecs/0/template/spec/containers/0/readinessProbe
        value:
          httpGet: {path: /-/healthz, port: 8000}
          timeoutSeconds: 5
          periodSeconds: 5
          failureThreshold: 1
      - op: add
        path: /spec/headGroupSpec/template/metadata/annotations
        value: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
replacements:
  - source: {kind: RayCluster, fieldPath: spec}
    targets:
      - select: {kind: RayService}
        fieldPaths: [spec.rayClusterConfig]
