# Adds breakerd to every Deployment that has the label below. docs/kubernetes.md shows how to use it.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

patches:
  - path: sidecar.yaml
    target:
      kind: Deployment
      labelSelector: breakerd/sidecar=true
