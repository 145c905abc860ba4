# Each pod has eight GPUs and is one stage of a pipeline. `size` says how many pods an engine takes.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: baton-group  # The controller makes a Service of this name, so it cannot be baton-engine.
spec:
  startupPolicy: LeaderCreated  # The leader is ready only once the others have joined it.
  rolloutStrategy:
    type: RollingUpdate
    # The controller takes maxUnavailable off the surge, so any more than 0 would stop a lone group before the next is up.
    rollingUpdateConfiguration: {maxSurge: 1, maxUnavailable: 0}
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart
    # These have no port to probe. They end when they lose the leader, and it when it loses one of them.
    workerTemplate:
      metadata:
        labels: {app.kubernetes.io/name: baton, app.kubernetes.io/component: engine-ranks}
      spec: &pod
        enableServiceLinks: false
        automountServiceAccountToken: false
        terminationGracePeriodSeconds: 45
        tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
        securityContext:
          runAsNonRoot: true
          fsGroup: 1000
          fsGroupChangePolicy: OnRootMismatch
          seccompProfile: {type: RuntimeDefault}
        containers:
          - &container
            name: baton
            image: baton-engine
            args:
              - engine
              - --tensor-parallel-size=8
              - --pipeline-parallel-size=$(LWS_GROUP_SIZE)
              - --nnodes=$(LWS_GROUP_SIZE)
              - --node-rank=$(LWS_WORKER_INDEX)
              - --master-addr=$(LWS_LEADER_ADDRESS)
            envFrom:
              - configMapRef: {name: baton-settings}
              - secretRef: {name: baton-secrets}
            env:
              - &no-api-key {name: BATON_API_KEY, value: ""}  # Only the API needs the one in baton-secrets.
              - &no-store {name: BATON_RESPONSE_STORE, value: ""}  # Its URL may hold a password.
            resources:
              requests: {cpu: "16", memory: 64Gi, ephemeral-storage: 4Gi}
              limits: {nvidia.com/gpu: 8}
            securityContext:
              readOnlyRootFilesystem: true
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
            volumeMounts:
              - {name: cache, mountPath: /data}
              - {name: home, mountPath: /home/baton}
              - {name: tmp, mountPath: /tmp}
              - {name: shm, mountPath: /dev/shm}
        volumes:
          # A group that is recreated would otherwise download the model again.
          - {name: cache, persistentVolumeClaim: {claimName: baton-cache}}
          - {name: home, emptyDir: {}}
          - {name: tmp, emptyDir: {}}
          - {name: shm, emptyDir: {medium: Memory, sizeLimit: 16Gi}}  # NCCL's, between a pod's ranks
    leaderTemplate:
      metadata:
        # The Service baton-engine selects these, so the APIs see one engine for each group.
        labels: {app.kubernetes.io/name: baton, app.kubernetes.io/component: engine}
        annotations: {prometheus.io/scrape: "true", prometheus.io/port: "7201"}
      spec:
        <<: *pod
        containers:
          - <<: *container
            env:
              - {name: BATON_LISTEN, value: "tcp://0.0.0.0:7200"}
              - *no-api-key
              - *no-store
            ports: [{name: link, containerPort: 7200}, {name: http, containerPort: 7201}]
            startupProbe: {httpGet: {path: /live, port: http}, periodSeconds: 2, failureThreshold: 300}
            readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 2, timeoutSeconds: 5}
            livenessProbe: {httpGet: {path: /live, port: http}, periodSeconds: 10, timeoutSeconds: 10}
