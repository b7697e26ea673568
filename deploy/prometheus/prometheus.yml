# For a daemon started with --listen 9477.
rule_files: [alerts.yml]

scrape_configs:
  - job_name: evrm
    scrape_interval: 15s
    static_configs:
      - targets: ["127.0.0.1:9477"]
