# Engines, on the CPU; ../gpu puts them on GPUs.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: baton-engine
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: engine}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  minReadySeconds: 35  # Cluster DNS may hide a new pod from the APIs for 30 s, and the old one must last until then.
  template:
    metadata:
      labels: {app.kubernetes.io/component: engine}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "7201"}
    spec:
      containers:
        - name: baton
          image: baton-engine
          args: [engine]
          env:
            - {name: BATON_LISTEN, value: "tcp://0.0.0.0:7200"}
            - {name: BATON_API_KEY, value: ""}  # Only the API needs the one in baton-secrets.
            - {name: BATON_RESPONSE_STORE, value: ""}  # Its URL may hold a password.
          ports: [{name: link, containerPort: 7200}, {name: http, containerPort: 7201}]
          resources:
            # The weights are downloaded to the node's disk, where a pod beyond its request is the first to be evicted.
            requests: {cpu: "4", memory: 8Gi, ephemeral-storage: 10Gi}
            limits: {cpu: "4", memory: 8Gi}  # The engine sizes its threads and KV pool from these.
          startupProbe: {httpGet: {path: /live, port: http}, periodSeconds: 2, failureThreshold: 300}
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 2, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /live, port: http}, periodSeconds: 10, timeoutSeconds: 10}
---
apiVersion: v1
kind: Service
metadata:
  name: baton-engine
spec:
  clusterIP: None
  selector: {app.kubernetes.io/component: engine}
  publishNotReadyAddresses: true  # APIs connect while it loads, and so use it as soon as it is ready.
  ports: [{name: link, port: 7200}, {name: http, port: 7201}]
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: baton-engine
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: baton-engine}
  minReplicas: 1
  maxReplicas: 8
  metrics:
    # Sequences wait only when an engine has no room, and a filling KV pool comes before that.
    - type: Pods
      pods:
        metric: {name: baton_worker_waiting}
        target: {type: AverageValue, averageValue: "4"}
    - type: Pods
      pods:
        metric: {name: baton_worker_kv_cache_usage}
        target: {type: AverageValue, averageValue: 800m}
  behavior:
    scaleUp:
      # A new engine takes minutes to load, and reports nothing until then.
      policies: [{type: Pods, value: 2, periodSeconds: 180}]
    scaleDown:
      stabilizationWindowSeconds: 600  # One that leaves takes its prefix cache with it.
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: baton-engine
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: engine}
