# promtool test rules deploy/prometheus-alerts.test.yml
# Each alert meets one series that should fire it, and one that should not.
rule_files:
  - prometheus-alerts.yml

evaluation_interval: 1m

tests:
  - name: pools
    interval: 1m
    input_series:
      - {series: 'experts_swarm_replicas{expert="gone.0"}', values: "2 0x20"}
      - {series: 'experts_swarm_replicas{expert="thin.0"}', values: "2 1x20"}
      - {series: 'experts_swarm_replicas{expert="lone.0"}', values: "1x21"}
      - {series: 'experts_swarm_replicas{expert="restarted.0"}', values: "2x7 1 1 0 2x9"}
    alert_rule_test:
      - alertname: ExpertUnserved
        eval_time: 10m
        exp_alerts:
          - exp_labels: {expert: gone.0, severity: critical}
            exp_annotations: {summary: "gone.0 has no replica, so calls to it wait and then fail."}
      - alertname: ExpertOnLastReplica
        eval_time: 9m
        exp_alerts:
          - exp_labels: {expert: thin.0, severity: warning}
            exp_annotations: {summary: "thin.0 is down to one replica."}

  - name: bad replicas
    interval: 1m
    input_series:
      - {series: 'experts_swarm_hung{server="a"}', values: "0x3 1x6"}
      - {series: 'experts_swarm_hung{server="interrupted"}', values: "0x7 1 0"}
      - {series: 'experts_swarm_left_out{expert="ffn.0", server="a"}', values: "0x10"}
      - {series: 'experts_swarm_left_out{expert="ffn.0", server="b"}', values: "0x7 1x2"}
    alert_rule_test:
      - alertname: ExpertsServerHung
        eval_time: 8m
        exp_alerts:
          - exp_labels: {server: a, severity: critical}
            exp_annotations: {summary: "The device of server a hangs: restart the server."}
      - alertname: ExpertReplicaLeftOut
        eval_time: 8m
        exp_alerts:
          - exp_labels: {expert: ffn.0, server: b, severity: warning}
            exp_annotations: {summary: "ffn.0 gave NaN or inf on server b, and not on another."}

  - name: a split swarm
    interval: 1m
    input_series:
      - {series: 'experts_swarm_entry_point_up{address="down"}', values: "1x3 0x6"}
      - {series: 'experts_swarm_entry_point_up{address="restarted"}', values: "1x7 0 1"}
      - {series: 'experts_swarm_unlisted{server="a"}', values: "0x3 1x6"}
      - {series: 'experts_swarm_unlisted{server="rejoining"}', values: "0x7 1 0"}
    alert_rule_test:
      - alertname: ExpertsEntryPointDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {address: down, severity: warning}
            exp_annotations: {summary: "The entry point down does not answer, so nobody can join through it."}
      - alertname: ExpertsServerUnlisted
        eval_time: 8m
        exp_alerts:
          - exp_labels: {server: a, severity: critical}
            exp_annotations: {summary: "Server a answers, but is not in the DHT, so clients may not find it."}

  - name: memory
    interval: 1m
    input_series:
      - {series: 'experts_swarm_memory_used_bytes{server="a"}', values: "95x10"}
      - {series: 'experts_swarm_memory_used_bytes{server="large"}', values: "95x10"}
      - {series: 'experts_swarm_memory_used_bytes{server="peak"}', values: "50x7 99x2"}
      - {series: 'experts_swarm_memory_bytes{server="a"}', values: "100x10"}
      - {series: 'experts_swarm_memory_bytes{server="large"}', values: "200x10"}
      - {series: 'experts_swarm_memory_bytes{server="peak"}', values: "100x10"}
    alert_rule_test:
      - alertname: ExpertsMemoryNearlyFull
        eval_time: 9m
        exp_alerts:
          - exp_labels: {server: a, severity: warning}
            exp_annotations: {summary: "Server a uses over 90% of its device's memory."}

  - name: scraping
    interval: 1m
    input_series:
      - {series: 'up{job="experts-swarm"}', values: "1x5 0x5"}
      - {series: 'up{job="experts-servers", server="a", host="one"}', values: "0x10"}
      - {series: 'up{job="experts-servers", server="killed", host="two"}', values: "1x8 0 stale"}
    alert_rule_test:
      - {alertname: ExpertsDashboardDown, eval_time: 5m}
      - alertname: ExpertsDashboardDown
        eval_time: 9m
        exp_alerts:
          - exp_labels: {job: experts-swarm, severity: critical}
            exp_annotations:
              summary: "The dashboard does not answer, so new servers and unserved experts go unnoticed."
      - alertname: ExpertsServerUnreachable
        eval_time: 9m
        exp_alerts:
          - exp_labels: {job: experts-servers, server: a, host: one, severity: warning}
            exp_annotations: {summary: "Server a on one is listed, but cannot be scraped."}

  - name: devices
    interval: 1m
    input_series:
      - {series: 'experts_server_busy_seconds_total{server="hung", host="one"}', values: "0+60x30"}
      - {series: 'experts_server_busy_seconds_total{server="full", host="one"}', values: "0+58x30"}
      - {series: 'experts_server_busy_seconds_total{server="calm", host="one"}', values: "0+40x30"}
      - {series: 'experts_server_busy_seconds_total{server="idle", host="one"}', values: "7x30"}
      - {series: 'experts_server_compute_seconds_count{server="hung", host="one", op="forward"}', values: "9x30"}
      - {series: 'experts_server_compute_seconds_count{server="idle", host="one", op="forward"}', values: "9x30"}
      - {series: 'experts_server_compute_seconds_count{server="full", host="one", op="forward"}', values: "0x30"}
      - {series: 'experts_server_compute_seconds_count{server="full", host="one", op="step"}', values: "0+9x30"}
    alert_rule_test:
      - alertname: ExpertsServerStuck
        eval_time: 10m
        exp_alerts:
          - exp_labels: {server: hung, host: one, severity: critical}
            exp_annotations: {summary: "Server hung on one computes, but finishes nothing."}
      - {alertname: ExpertsServerSaturated, eval_time: 10m}
      - alertname: ExpertsServerSaturated
        eval_time: 25m
        exp_alerts:
          - exp_labels: {server: hung, host: one, severity: warning}
            exp_annotations: {summary: "Server hung on one is over 90% busy: add replicas."}
          - exp_labels: {server: full, host: one, severity: warning}
            exp_annotations: {summary: "Server full on one is over 90% busy: add replicas."}

  - name: budgets
    interval: 1m
    input_series:
      - {series: 'experts_server_requests_total{server="a", host="one", op="forward", outcome="ok"}', values: "0+90x20"}
      - {series: 'experts_server_requests_total{server="a", host="one", op="forward", outcome="busy"}', values: "0+9x20"}
      - {series: 'experts_server_requests_total{server="b", host="one", op="forward", outcome="ok"}', values: "0+90x20"}
      - {series: 'experts_server_requests_total{server="b", host="one", op="forward", outcome="busy"}', values: "0+1x20"}
      - {series: 'experts_server_graph_evictions_total{server="a"}', values: "0+3x20"}
      - {series: 'experts_server_graph_evictions_total{server="b"}', values: "0x11 50x8"}
      - {series: 'experts_server_cache_bytes{server="a"}', values: "95x20"}
      - {series: 'experts_server_cache_bytes{server="b"}', values: "95x20"}
      - {series: 'experts_server_cache_budget_bytes{server="a"}', values: "100x20"}
      - {series: 'experts_server_cache_budget_bytes{server="b"}', values: "200x20"}
    alert_rule_test:
      - alertname: ExpertsServerTurnsCallsAway
        eval_time: 15m
        exp_alerts:
          - exp_labels: {server: a, host: one, severity: warning}
            exp_annotations: {summary: "Server a on one answers 'busy' to over 5% of requests."}
      - alertname: ExpertsGraphsEvicted
        eval_time: 15m
        exp_alerts:
          - exp_labels: {server: a, severity: warning}
            exp_annotations: {summary: "Server a drops graphs, so forwards run twice: raise --graph-bytes."}
      - alertname: ExpertsCacheNearlyFull
        eval_time: 15m
        exp_alerts:
          - exp_labels: {server: a, severity: warning}
            exp_annotations: {summary: "Server a will soon refuse sessions: raise --cache-bytes."}

  - name: clients
    interval: 1m
    input_series:
      - {series: 'experts_client_failovers_total{instance="often", expert="ffn.0"}', values: "0+1x20"}
      - {series: 'experts_client_failovers_total{instance="once", expert="ffn.0"}', values: "0x11 8x8"}
      - {series: 'experts_client_unserved_total{instance="often", expert="ffn.0"}', values: "0x13 1x6"}
      - {series: 'experts_client_unserved_total{instance="once", expert="ffn.0"}', values: "0 1x19"}
    alert_rule_test:
      - alertname: ExpertsClientKeepsFailingOver
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: often, severity: warning}
            exp_annotations: {summary: "Replicas keep failing under client often."}
      - alertname: ExpertsClientUnserved
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: often, expert: ffn.0, severity: critical}
            exp_annotations: {summary: "Client often found no replica of ffn.0."}
