# Scrapes a fleet on fixed hosts. prometheus-kubernetes.yml does the same for the Helm chart.
global:
  scrape_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # Each control by its own address, since each counts its own requests.
  - job_name: kindling-control
    authorization: {credentials_file: kindling-api-key}
    static_configs:
      - targets: ["control-1.example.com:7070", "control-2.example.com:7070"]

  # A node's port takes only the fleet's certificates, so any control relays: /metrics?node=ID.
  - job_name: kindling-node
    authorization: {credentials_file: kindling-api-key}
    static_configs:
      - targets: [node-1, node-2]
    relabel_configs:
      - {source_labels: [__address__], target_label: __param_node}
      - {source_labels: [__address__], target_label: instance}
      - {target_label: __address__, replacement: "kindling.example.com:7070"}
