# For the compose file. Elsewhere, list every gateway's HTTP port, and never a load balancer:
# each gateway counts its own requests.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: warmfleet
    # Once the gateway has keys, only its admin key gets the tenants' series.
    # authorization: {credentials_file: /path/to/admin-key}
    static_configs:
      - targets: ["warmfleet:8000"]
