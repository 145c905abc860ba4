# A component that replaces the engines by groups of pods, each group one engine. It needs the LeaderWorkerSet
# controller, and an engine image that was built with DEVICE=cuda. Use it in place of ../gpu.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [engine.yaml]
configurations: [references.yaml]
patches:
  - patch: |
      $patch: delete
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: baton-engine
  - patch: |
      apiVersion: autoscaling/v2
      kind: HorizontalPodAutoscaler
      metadata:
        name: baton-engine
      spec:
        scaleTargetRef: {apiVersion: leaderworkerset.x-k8s.io/v1, kind: LeaderWorkerSet, name: baton-group}
