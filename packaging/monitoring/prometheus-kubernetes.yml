# Scrapes the Helm release `kindling` in the namespace `kindling`. Prometheus must be allowed to list
# and watch the pods there.
global:
  scrape_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # Each control by its own address, since each counts its own requests.
  - job_name: kindling-control
    authorization: {credentials_file: kindling-api-key}
    kubernetes_sd_configs:
      - role: pod
        namespaces: {names: [kindling]}
        selectors: [{role: pod, label: "app.kubernetes.io/name=kindling"}]
    relabel_configs:
      - {source_labels: [__meta_kubernetes_pod_container_name], regex: control, action: keep}
      - {source_labels: [__meta_kubernetes_pod_name], target_label: instance}

  # A node's port takes only the fleet's certificates, so any control relays: /metrics?node=ID.
  - job_name: kindling-node
    authorization: {credentials_file: kindling-api-key}
    kubernetes_sd_configs:
      - role: pod
        namespaces: {names: [kindling]}
        selectors: [{role: pod, label: "app.kubernetes.io/name=kindling"}]
    relabel_configs:
      - {source_labels: [__meta_kubernetes_pod_container_name], regex: node, action: keep}
      - {source_labels: [__meta_kubernetes_pod_node_name], target_label: __param_node}
      - {source_labels: [__meta_kubernetes_pod_node_name], target_label: instance}
      - {target_label: __address__, replacement: "kindling.kindling.svc:7070"}
