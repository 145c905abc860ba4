# API replicas. Clients use the Service `baton`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: baton-api
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: api}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/component: api}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      containers:
        - name: baton
          image: baton-api
          args: [api]
          env:
            - {name: BATON_PREPROCESS_ADDRESSES, value: "tcp://baton-preprocess:7100"}
            - {name: BATON_ENGINE_ADDRESSES, value: "tcp://baton-engine:7200"}
            - {name: BATON_DETOK_ADDRESSES, value: "tcp://baton-detok:7300"}
          ports: [{name: http, containerPort: 8000}]
          resources:
            requests: {cpu: "1", memory: 1Gi, ephemeral-storage: 512Mi}
          # A new replica gets traffic once it can serve. After that it stays in the Service even with no engine,
          # since it holds requests until one is back.
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 2, failureThreshold: 1800}
          readinessProbe: {httpGet: {path: /live, port: http}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /live, port: http}, periodSeconds: 10, timeoutSeconds: 10}
          # Connections keep coming until every node has heard that the pod is leaving.
          lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
---
apiVersion: v1
kind: Service
metadata:
  name: baton-api
spec:
  clusterIP: None
  selector: {app.kubernetes.io/component: api}
  ports: [{name: http, port: 8000}]
---
apiVersion: v1
kind: Service
metadata:
  name: baton
spec:
  selector: {app.kubernetes.io/component: api}
  ports: [{name: http, port: 8000}]
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: baton-api
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: baton-api}
  minReplicas: 2
  maxReplicas: 16
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}
    # Half of --max-concurrent-requests, beyond which a replica answers 429.
    - type: Pods
      pods:
        metric: {name: baton:admitted_requests}
        target: {type: AverageValue, averageValue: "512"}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: baton-api
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: api}
