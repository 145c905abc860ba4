# The four services on CPUs. docs/deploy.md shows the overlay that names your images and model.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [api.yaml, preprocess.yaml, engine.yaml, detok.yaml]
labels:
  - pairs: {app.kubernetes.io/name: baton}
    includeSelectors: true
configMapGenerator:
  - name: baton-settings
    literals: [BATON_MODEL=HuggingFaceTB/SmolLM2-360M-Instruct]
patches:
  - path: every-pod.yaml
    target: {kind: Deployment}
