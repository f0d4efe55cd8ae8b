# prometheus --config.file deploy/prometheus.yml --storage.tsdb.path DIR
# It expects `experts dashboard` on this host, at its default port. Otherwise change both addresses.
global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - prometheus-alerts.yml

scrape_configs:
  # Every `experts serve --metrics-port`, as it comes and goes, labelled with `server` and `host`.
  - job_name: experts-servers
    http_sd_configs:
      - url: http://127.0.0.1:8080/targets
        refresh_interval: 5s

  - job_name: experts-swarm
    static_configs:
      - targets: ["127.0.0.1:8080"]

  # Clients and gateways are not in the DHT. List them in files such as [{"targets": ["trainer:9400"]}].
  - job_name: experts-clients
    file_sd_configs:
      - files: ["clients/*.json"]
