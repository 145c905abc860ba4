# The settings' ConfigMap gets a hash in its name, and kustomize does not know where this kind refers to it.
nameReference:
  - kind: ConfigMap
    fieldSpecs:
      - {kind: LeaderWorkerSet, path: spec/leaderWorkerTemplate/leaderTemplate/spec/containers/envFrom/configMapRef/name}
      - {kind: LeaderWorkerSet, path: spec/leaderWorkerTemplate/workerTemplate/spec/containers/envFrom/configMapRef/name}
