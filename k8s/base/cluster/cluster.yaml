# The cluster that ../service and ../job each copy into their resource. It isn't applied itself.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: shoal
  annotations:
    config.kubernetes.io/local-config: "true"
spec:
  rayVersion: 2.61.0 # the image's build fails if requirements.lock has another
  authOptions:
    mode: token # the operator makes the Secret
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 120
    securityContext: &unprivileged
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}

  headGroupSpec:
    rayStartParams:
      num-cpus: "0" # a replica reserves some, so none runs here
      dashboard-host: 0.0.0.0
      object-store-memory: &store "1610612736" # kv_store_memory, and some room
    template:
      metadata: &labelled
        labels:
          app.kubernetes.io/instance: shoal
      spec:
        securityContext: &not-root
          runAsNonRoot: true
          runAsUser: 1000
          runAsGroup: 1000
          fsGroup: 1000
          fsGroupChangePolicy: OnRootMismatch
          seccompProfile: {type: RuntimeDefault}
        terminationGracePeriodSeconds: &grace 150 # more than Ray's drain, below
        containers:
          - name: ray
            image: shoal:cpu
            securityContext: *unprivileged
            ports:
              - {name: serve, containerPort: 8000}
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
            env: &environment
              - name: SHOAL_API_KEY
                valueFrom:
                  secretKeyRef: {name: shoal, key: api-key}
              - name: HF_TOKEN
                valueFrom:
                  secretKeyRef: {name: shoal, key: hf-token, optional: true}
              - name: SHOAL_NODE_NAME # for errors
                valueFrom:
                  fieldRef: {fieldPath: spec.nodeName}
              - {name: HF_HOME, value: /mnt/cache}
              # After SIGTERM, a replica serves on until another is ready, or for this long.
              - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "120"}
              - {name: RAY_SERVE_ENABLE_HA_PROXY, value: "1"}
              - {name: RAY_SERVE_THROUGHPUT_OPTIMIZED, value: "1"}
              # HAProxy reloads at each update, and cuts its old connections this much later.
              - {name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S, value: "1860"}
              - {name: RAY_worker_niceness, value: "0"}
            resources:
              requests: {cpu: "1", memory: 5Gi}
              limits: {cpu: "2", memory: 5Gi}
            # These ask Ray and not the model, so no download or load can outlast them.
            startupProbe: &started
              httpGet: &ray-health {path: /api/healthz, port: 52365}
              periodSeconds: 5
              failureThreshold: 120
            livenessProbe: &alive
              httpGet: *ray-health
              timeoutSeconds: 10
              periodSeconds: 10
              failureThreshold: 30
            readinessProbe: &ready
              httpGet: *ray-health
              timeoutSeconds: 10
              periodSeconds: 5
            volumeMounts: &mounts
              - {name: cache, mountPath: /mnt/cache}
              - {name: shared-memory, mountPath: /dev/shm}
        volumes:
          - {name: cache, emptyDir: {}}
          - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 2Gi}}

  workerGroupSpecs:
    - groupName: model
      # `replicas` belongs to the autoscaler. A live RayService ignores edits to the other two.
      minReplicas: 1
      maxReplicas: 2
      rayStartParams:
        object-store-memory: *store
      template:
        metadata: *labelled
        spec:
          securityContext: *not-root
          terminationGracePeriodSeconds: *grace
          automountServiceAccountToken: false
          containers:
            - name: ray
              image: shoal:cpu
              securityContext: *unprivileged
              env: *environment
              resources:
                requests: {cpu: "2", memory: 4Gi}
                limits: {cpu: "2", memory: 6Gi}
              startupProbe: *started
              livenessProbe: *alive
              readinessProbe: *ready
              volumeMounts: *mounts
          volumes:
            - {name: cache, emptyDir: {}}
            - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
