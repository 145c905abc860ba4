apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: baton-cache
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 200Gi}
