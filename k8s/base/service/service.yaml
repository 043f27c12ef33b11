# Each overlay's model.yaml adds serveConfigV2.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: shoal
spec:
  rayClusterDeletionDelaySeconds: 1860 # after an upgrade, the old cluster finishes its streams
  rayClusterConfig: {} # from ../cluster
