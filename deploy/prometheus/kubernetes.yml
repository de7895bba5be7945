# For a Prometheus in the Kubernetes cluster: add this job to its configuration, with the fleet's
# namespace in place of `default`. The headless Service names every gateway pod, and each is
# scraped, since each counts its own requests.
rule_files:
  - alerts.yml

scrape_configs:
  - job_name: warmfleet
    scrape_interval: 5s
    # Once the gateways have keys, only their admin key gets the tenants' series.
    # authorization: {credentials_file: /path/to/admin-key}
    dns_sd_configs:
      - names: [warmfleet-gateways.default.svc.cluster.local]
        type: A
        port: 8000
        refresh_interval: 10s
