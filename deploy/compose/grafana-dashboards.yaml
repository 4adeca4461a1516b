apiVersion: 1
providers:
  - name: breakerd
    type: file
    options:
      path: /etc/grafana/dashboards
