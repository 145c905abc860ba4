# The default storage class is often block storage, which has no ReadWriteMany. docs/guides/kubernetes.md shows how to name another.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: baton-cache
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 200Gi}
