apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: breakerd # the job becomes NAMESPACE/breakerd, which the alert rules match
spec:
  selector:
    matchLabels:
      breakerd/sidecar: "true"
  podMetricsEndpoints:
    - port: breakerd-admin
      interval: 15s
