# What the four Deployments have in common.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: each
spec:
  template:
    spec:
      enableServiceLinks: false  # The Service `baton` would otherwise set BATON_PORT to a URL.
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45  # more than the preStop hook and BATON_SHUTDOWN_GRACE
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: baton
          envFrom:
            - configMapRef: {name: baton-settings}
            - secretRef: {name: baton-secrets}  # BATON_CLUSTER_KEY, and HF_TOKEN if the model needs one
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
        - {name: cache, emptyDir: {}}
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
