# The API has a monitor of its own, since only it may need the clients' key.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: baton-api
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: baton, app.kubernetes.io/component: api}
  podMetricsEndpoints: [{port: http, interval: 15s}]
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: baton-workers
spec:
  selector:
    matchExpressions:
      - {key: app.kubernetes.io/name, operator: In, values: [baton, baton-model]}
      - {key: app.kubernetes.io/component, operator: In, values: [preprocess, engine, detok]}
  podMetricsEndpoints: [{port: http, interval: 15s}]
