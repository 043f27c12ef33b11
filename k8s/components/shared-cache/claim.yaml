apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: shoal-cache
spec:
  accessModes: [ReadWriteMany] # add a storageClassName if the default class lacks it
  resources:
    requests: {storage: 100Gi}
