# Preprocess workers: templates, tokenizing and media.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: baton-preprocess
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: preprocess}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  minReadySeconds: 35  # Cluster DNS may hide a new pod from the APIs for 30 s, and the old one must last until then.
  template:
    metadata:
      labels: {app.kubernetes.io/component: preprocess}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "7101"}
    spec:
      containers:
        - name: baton
          image: baton-preprocess
          args: [preprocess]
          env:
            - {name: BATON_LISTEN, value: "tcp://0.0.0.0:7100"}
            - {name: BATON_API_KEY, value: ""}  # Only the API needs the one in baton-secrets.
            - {name: BATON_RESPONSE_STORE, value: ""}  # Its URL may hold a password.
          ports: [{name: link, containerPort: 7100}, {name: http, containerPort: 7101}]
          resources:
            requests: {cpu: "1", memory: 1Gi, ephemeral-storage: 512Mi}
          startupProbe: {httpGet: {path: /live, port: http}, periodSeconds: 2, failureThreshold: 300}
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 2, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /live, port: http}, periodSeconds: 10, timeoutSeconds: 10}
---
apiVersion: v1
kind: Service
metadata:
  name: baton-preprocess
spec:
  clusterIP: None
  selector: {app.kubernetes.io/component: preprocess}
  publishNotReadyAddresses: true  # APIs connect while it loads, and so use it as soon as it is ready.
  ports: [{name: link, port: 7100}, {name: http, port: 7101}]
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: baton-preprocess
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: baton-preprocess}
  minReplicas: 2
  maxReplicas: 32
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}
    # Calls that wait for a slow image host use no processor.
    - type: Pods
      pods:
        metric: {name: baton_worker_pending}
        target: {type: AverageValue, averageValue: "8"}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: baton-preprocess
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: preprocess}
