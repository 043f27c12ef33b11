# A RayCluster has no scale subresource, so a budget can only be a minAvailable count.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: shoal-head
spec:
  minAvailable: 1
  selector:
    matchLabels: {app.kubernetes.io/instance: shoal, ray.io/node-type: head}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: shoal-model
spec:
  minAvailable: 1
  selector:
    matchLabels: {app.kubernetes.io/instance: shoal, ray.io/node-type: worker}
