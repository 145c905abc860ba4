# A component that keeps downloads on one volume for all pods, so that a new engine downloads nothing.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [claim.yaml]
patches:
  - target: {kind: Deployment}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: each
      spec:
        template:
          spec:
            volumes:
              - {name: cache, emptyDir: null, persistentVolumeClaim: {claimName: baton-cache}}
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: baton-engine
      spec:
        template:
          spec:
            containers:
              - name: baton
                resources:
                  requests: {ephemeral-storage: 4Gi}  # Only compiled kernels are left on the node's disk.
