# For `promtool test rules`. Each case lists all the alerts that fire, so any other fails it.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: an upgrade, with a short gap in everything, is quiet
    interval: 1m
    input_series:
      - {series: 'up{job="kindling-control",instance="a"}', values: 1 1 0 1x20}
      - {series: 'up{job="kindling-node",instance="n"}', values: 1 0 0 0 1x20}
      - {series: 'kindling_fleet_leader{instance="a"}', values: 1 1 0 1x20}
      - {series: 'kindling_fleet_database_up{instance="a"}', values: 1x23}
      - {series: 'kindling_fleet_nodes{state="ready"}', values: 1 0 0 0 1x20}
      - {series: 'kindling_pool_size{template="base"}', values: 4x23}
      - {series: 'kindling_pool_ready{template="base"}', values: 4 0 0 0 4x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 3m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: []

  - name: with no control, nodes are not blamed
    interval: 1m
    input_series:
      - {series: 'up{job="kindling-control",instance="a"}', values: 0x40}
      - {series: 'up{job="kindling-node",instance="n"}', values: 0x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="KindlingNoControl"}', value: 1}

  - name: PostgreSQL is down, and then nobody leads
    interval: 1m
    input_series:
      - {series: 'up{job="kindling-control",instance="a"}', values: 1x40}
      - {series: 'kindling_fleet_nodes{state="ready"}', values: 2x40}
      - {series: 'kindling_fleet_database_up{instance="a"}', values: 0x9 1x30}
      - {series: 'kindling_fleet_leader{instance="a"}', values: 0x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="KindlingDatabaseDown"}', value: 1}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="KindlingNoLeader"}', value: 1}

  - name: the only node is lost
    interval: 1m
    input_series:
      - {series: 'up{job="kindling-control",instance="a"}', values: 1x40}
      - {series: 'up{job="kindling-node",instance="n"}', values: 1 0x39}
      - {series: 'kindling_fleet_leader{instance="a"}', values: 1x40}
      - {series: 'kindling_fleet_nodes{state="ready"}', values: 1 0x39}
      - {series: 'kindling_fleet_nodes_lost_total', values: 0 1x39}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 2m
        exp_samples:
          - {labels: '{alertname="KindlingNodeLost"}', value: 1}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="KindlingNoReadyNode"}', value: 1}
          - {labels: '{alertname="KindlingNodeUnreachable"}', value: 1}

  - name: the bucket fails, and then the node restarts and counts from zero
    interval: 1m
    input_series:
      - {series: 'up{job="kindling-control",instance="a"}', values: 1x40}
      - {series: 'kindling_fleet_node_bucket_failures{node="n",instance="a"}', values: 0+3x19 0x20}
      - {series: 'kindling_fleet_node_bucket_failures{node="n",instance="b"}', values: 0+3x19 0x20}
      - {series: 'kindling_fleet_requests_total{class="2xx"}', values: 0+90x40}
      - {series: 'kindling_fleet_requests_total{class="5xx"}', values: 0+10x19 190x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="KindlingBucketFailing"}', value: 1}
          - {labels: '{alertname="KindlingServerErrors"}', value: 1}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: []

  - name: one full node is no full fleet, and two are
    interval: 1m
    input_series:
      - {series: 'up{job="kindling-control",instance="a"}', values: 1x40}
      - {series: 'kindling_fleet_node_memory_mib{node="n"}', values: 1000x40}
      - {series: 'kindling_fleet_node_memory_mib{node="m"}', values: 0x19 900x20}
      - {series: 'kindling_fleet_node_max_memory_mib{node="n"}', values: 1000x40}
      - {series: 'kindling_fleet_node_max_memory_mib{node="m"}', values: 1000x40}
      - {series: 'kindling_fleet_placements_total{outcome="refused"}', values: 0x19 1+1x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 19m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 39m
        exp_samples:
          - {labels: '{alertname="KindlingFleetNearlyFull"}', value: 1}
          - {labels: '{alertname="KindlingCreatesRefused"}', value: 1}

  - name: a node in trouble
    interval: 1m
    input_series:
      - {series: 'up{job="kindling-control",instance="a"}', values: 1x40}
      - {series: 'kindling_store_free_bytes{instance="n"}', values: 5x40}
      - {series: 'kindling_store_size_bytes{instance="n"}', values: 100x40}
      - {series: 'kindling_failures_total{instance="n",kind="refill"}', values: 0+1x40}
      - {series: 'kindling_pool_size{instance="n",template="base"}', values: 4x40}
      - {series: 'kindling_pool_ready{instance="n",template="base"}', values: 0x40}
      - {series: 'kindling_customer_keys{instance="n",state="unreachable"}', values: 1x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 1m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KindlingStoreNearlyFull"}', value: 1}
          - {labels: '{alertname="KindlingVmsFailing"}', value: 1}
          - {labels: '{alertname="KindlingPoolEmpty"}', value: 1}
          - {labels: '{alertname="KindlingKeyServiceUnreachable"}', value: 1}
