# Detok workers: ids to text.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: baton-detok
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: detok}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  minReadySeconds: 35  # Cluster DNS may hide a new pod from the APIs for 30 s, and the old one must last until then.
  template:
    metadata:
      labels: {app.kubernetes.io/component: detok}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "7301"}
    spec:
      containers:
        - name: baton
          image: baton-detok
          args: [detok]
          env:
            - {name: BATON_LISTEN, value: "tcp://0.0.0.0:7300"}
            - {name: BATON_API_KEY, value: ""}  # Only the API needs the one in baton-secrets.
            - {name: BATON_RESPONSE_STORE, value: ""}  # Its URL may hold a password.
          ports: [{name: link, containerPort: 7300}, {name: http, containerPort: 7301}]
          resources:
            requests: {cpu: "1", memory: 512Mi, ephemeral-storage: 512Mi}
          startupProbe: {httpGet: {path: /live, port: http}, periodSeconds: 2, failureThreshold: 300}
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 2, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /live, port: http}, periodSeconds: 10, timeoutSeconds: 10}
---
apiVersion: v1
kind: Service
metadata:
  name: baton-detok
spec:
  clusterIP: None
  selector: {app.kubernetes.io/component: detok}
  publishNotReadyAddresses: true  # APIs connect while it loads, and so use it as soon as it is ready.
  ports: [{name: link, port: 7300}, {name: http, port: 7301}]
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: baton-detok
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: baton-detok}
  minReplicas: 2
  maxReplicas: 16
  metrics:
    # One thread does the work, so the request of one core is all that a replica can use.
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: baton-detok
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: detok}
