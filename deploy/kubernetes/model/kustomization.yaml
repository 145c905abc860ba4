# The workers of one more model, for the API of ../base. docs/guides/docker.md shows the overlay that names it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
labels:
  - pairs: {app.kubernetes.io/name: baton-model}  # The first model's Services and autoscalers must not count these.
    includeSelectors: true
patches:
  - target: {name: "baton(-api|-store)?"}
    patch: |
      $patch: delete
      kind: each
      metadata: {name: each}
