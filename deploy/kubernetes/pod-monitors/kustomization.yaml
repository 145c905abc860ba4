# A component for the Prometheus Operator, which does not read the pods' prometheus.io annotations.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [monitors.yaml]
