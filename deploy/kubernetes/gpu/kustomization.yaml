# A component that gives each engine one NVIDIA GPU. Its image must have been built with DEVICE=cuda.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: baton-engine
      spec:
        template:
          spec:
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: baton
                resources:
                  requests: {memory: 16Gi, ephemeral-storage: 40Gi}
                  limits: {nvidia.com/gpu: 1, cpu: null, memory: null}
