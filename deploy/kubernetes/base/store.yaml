# Valkey, which holds the stored responses of all API replicas. See docs/reference/stored-responses.md.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: baton-store
spec:
  serviceName: baton-store
  selector:
    matchLabels: {app.kubernetes.io/component: store}
  template:
    metadata:
      labels: {app.kubernetes.io/component: store}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        fsGroup: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: valkey
          image: valkey/valkey:8.1-alpine
          args: [--appendonly, "yes", --maxmemory, 1gb, --maxmemory-policy, noeviction, --protected-mode, "no"]
          ports: [{name: valkey, containerPort: 6379}]
          resources:
            requests: {cpu: 100m, memory: 1536Mi}
          readinessProbe: {tcpSocket: {port: valkey}, periodSeconds: 2}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts: [{name: data, mountPath: /data}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 8Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: baton-store
spec:
  clusterIP: None
  selector: {app.kubernetes.io/component: store}
  ports: [{name: valkey, port: 6379}]
---
# It has no password, so only the APIs may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: baton-store
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: store}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: api}
