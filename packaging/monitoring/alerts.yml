# Alert rules for a fleet. They expect the jobs of prometheus.yml, and one fleet for each Prometheus.
# Every control reports the same gauges of nodes, so those are taken by `max`.
groups:
  - name: kindling-controls
    rules:
      - alert: KindlingNoControl
        expr: absent(up{job="kindling-control"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No control answers, so the API is down.
      - alert: KindlingDatabaseDown
        expr: kindling_fleet_database_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach PostgreSQL. Sandboxes run on, and creates get 503."
      - alert: KindlingNoLeader
        expr: sum(kindling_fleet_leader) == 0 and min(kindling_fleet_database_up) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No control leads, so lost nodes are not noticed and pools are not spread.
      - alert: KindlingServerErrors
        expr: >-
          sum(rate(kindling_fleet_requests_total{class="5xx"}[5m]))
          / sum(rate(kindling_fleet_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests get a 5xx status."
      - alert: KindlingCreatesRefused
        expr: sum(rate(kindling_fleet_placements_total{outcome="refused"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Creates find no node with room. Add a node.
      - alert: KindlingNoReadyNode
        expr: count(kindling_fleet_leader) unless max(kindling_fleet_nodes{state="ready"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No node takes sandboxes. See `kindling nodes`.
      - alert: KindlingNodeLost
        expr: sum(increase(kindling_fleet_nodes_lost_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A node was lost, and its running sandboxes have failed. See `kindling nodes`.
      - alert: KindlingFleetNearlyFull
        expr: >-
          sum(max by (node) (kindling_fleet_node_memory_mib))
          / sum(max by (node) (kindling_fleet_node_max_memory_mib)) > 0.9
          or sum(max by (node) (kindling_fleet_node_sandboxes))
          / sum(max by (node) (kindling_fleet_node_max_sandboxes)) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The fleet is {{ $value | humanizePercentage }} full, so a drain may find no room.
      - alert: KindlingBucketFailing
        expr: max by (node) (increase(kindling_fleet_node_bucket_failures[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} cannot use the bucket, so it cannot suspend or drain sandboxes."

  - name: kindling-nodes
    rules:
      - alert: KindlingNodeUnreachable
        expr: up{job="kindling-node"} == 0 and on () max(up{job="kindling-control"}) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Controls cannot get the metrics of {{ $labels.instance }}.
      - alert: KindlingStoreNearlyFull
        expr: kindling_store_free_bytes / kindling_store_size_bytes < 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The store of {{ $labels.instance }} has {{ $value | humanizePercentage }} free.
      - alert: KindlingVmsFailing
        expr: increase(kindling_failures_total[15m]) > 5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has repeated {{ $labels.kind }} failures. See its log."
      - alert: KindlingPoolEmpty
        expr: >-
          sum by (template) (kindling_pool_ready) == 0
          and sum by (template) (kindling_pool_size) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No VM of {{ $labels.template }} is ready, so each create waits for a restore.
      - alert: KindlingKeyServiceUnreachable
        expr: max(kindling_customer_keys{state="unreachable"}) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A tenant's key service does not answer. Its sandboxes are suspended if this lasts.
