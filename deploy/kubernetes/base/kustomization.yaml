# The four services on CPUs, and a store. docs/guides/kubernetes.md shows the overlay that names your images and model.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [api.yaml, preprocess.yaml, engine.yaml, detok.yaml, store.yaml]
labels:
  - pairs: {app.kubernetes.io/name: baton}
    includeSelectors: true
configMapGenerator:
  - name: baton-settings
    literals:
      - BATON_MODEL=HuggingFaceTB/SmolLM2-360M-Instruct
      - BATON_RESPONSE_STORE=redis://baton-store:6379
patches:
  - path: every-pod.yaml
    target: {kind: Deployment}
