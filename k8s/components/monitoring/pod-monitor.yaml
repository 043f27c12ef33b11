# One gateway's /metrics covers the whole cluster, so only the head is scraped.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: shoal
spec:
  selector:
    matchLabels: {app.kubernetes.io/instance: shoal, ray.io/node-type: head}
  podMetricsEndpoints:
    - port: serve
      interval: 15s
      authorization:
        credentials: {name: shoal, key: api-key}
