groups:
  - name: experts
    rules:
      - alert: ExpertUnserved
        expr: experts_swarm_replicas == 0
        for: 30s # half of a client's default wait_timeout
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.expert }} has no replica, so calls to it wait and then fail."

      - alert: ExpertOnLastReplica
        expr: experts_swarm_replicas == 1 and max_over_time(experts_swarm_replicas[1h]) > 1
        for: 5m # longer than a restart
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.expert }} is down to one replica."

      - alert: ExpertsDashboardDown
        expr: up{job="experts-swarm"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The dashboard does not answer, so new servers and unserved experts go unnoticed."

      - alert: ExpertsEntryPointDown
        expr: experts_swarm_entry_point_up == 0
        for: 1m # longer than a restart
        labels: {severity: warning}
        annotations:
          summary: "The entry point {{ $labels.address }} does not answer, so nobody can join through it."

      - alert: ExpertsServerUnlisted
        expr: experts_swarm_unlisted == 1
        for: 30s # as for an unserved expert, which is what its clients may see
        labels: {severity: critical}
        annotations:
          summary: "Server {{ $labels.server }} answers, but is not in the DHT, so clients may not find it."

      - alert: ExpertsServerUnreachable
        expr: up{job="experts-servers"} == 0
        for: 2m # a dead server has left the list by then
        labels: {severity: warning}
        annotations:
          summary: "Server {{ $labels.server }} on {{ $labels.host }} is listed, but cannot be scraped."

      - alert: ExpertsServerHung
        expr: experts_swarm_hung == 1
        for: 1m # a long call whose client was interrupted may still end
        labels: {severity: critical}
        annotations:
          summary: "The device of server {{ $labels.server }} hangs: restart the server."

      - alert: ExpertReplicaLeftOut
        expr: experts_swarm_left_out == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.expert }} gave NaN or inf on server {{ $labels.server }}, and not on another."

      - alert: ExpertsServerStuck
        expr: |
          rate(experts_server_busy_seconds_total[2m]) > 0.9
          and sum without (op) (rate(experts_server_compute_seconds_count[2m])) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Server {{ $labels.server }} on {{ $labels.host }} computes, but finishes nothing."

      - alert: ExpertsServerSaturated
        expr: rate(experts_server_busy_seconds_total[5m]) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Server {{ $labels.server }} on {{ $labels.host }} is over 90% busy: add replicas."

      - alert: ExpertsServerTurnsCallsAway
        expr: |
          sum without (op, outcome) (rate(experts_server_requests_total{op!="other", outcome="busy"}[5m]))
          / sum without (op, outcome) (rate(experts_server_requests_total{op!="other"}[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Server {{ $labels.server }} on {{ $labels.host }} answers 'busy' to over 5% of requests."

      - alert: ExpertsMemoryNearlyFull
        expr: experts_swarm_memory_used_bytes / experts_swarm_memory_bytes > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Server {{ $labels.server }} uses over 90% of its device's memory."

      - alert: ExpertsGraphsEvicted
        expr: rate(experts_server_graph_evictions_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Server {{ $labels.server }} drops graphs, so forwards run twice: raise --graph-bytes."

      - alert: ExpertsCacheNearlyFull
        expr: experts_server_cache_bytes / experts_server_cache_budget_bytes > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Server {{ $labels.server }} will soon refuse sessions: raise --cache-bytes."

      - alert: ExpertsClientKeepsFailingOver
        expr: sum without (expert) (rate(experts_client_failovers_total[5m])) > 0
        for: 10m # one crash is out of the window by then
        labels: {severity: warning}
        annotations:
          summary: "Replicas keep failing under client {{ $labels.instance }}."

      - alert: ExpertsClientUnserved
        expr: increase(experts_client_unserved_total[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "Client {{ $labels.instance }} found no replica of {{ $labels.expert }}."
