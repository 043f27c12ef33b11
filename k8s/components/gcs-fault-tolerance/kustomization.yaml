# Ray's state is kept in your Redis, so that the replicas stay loaded while a lost head is replaced.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: RayService}
    patch: |
      - op: add
        path: /spec/rayClusterConfig/gcsFaultToleranceOptions
        value:
          redisAddress: redis:6379
          redisPassword:
            valueFrom:
              secretKeyRef: {name: shoal, key: redis-password}
