# A fleet with Prometheus and Grafana: docker compose --file deploy/compose.yaml up --build
# Every port is published on loopback alone.
name: warmfleet

services:
  warmfleet:
    image: warmfleet:0.1.0-cpu
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      target: cpu
    command: [serve, --host, 0.0.0.0]
    environment:  # A name with no value is passed on if your shell has it.
      WARMFLEET_WORKERS: ${WARMFLEET_WORKERS:-2}
      WARMFLEET_MODEL:
      WARMFLEET_API_KEY:
      WARMFLEET_ADMIN_KEY:
      HF_TOKEN:
    ports:
      - 127.0.0.1:8000:8000
      - 127.0.0.1:50051:50051
    volumes:
      - cache:/home/warmfleet/.cache
    init: true
    shm_size: 1gb
    stop_grace_period: 45s  # longer than --drain-timeout
    restart: unless-stopped
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request; urllib.request.urlopen("http://127.0.0.1:8000/health")
      interval: 10s
      timeout: 5s
      start_period: 30m  # The ports open only when the model is loaded.

  prometheus:
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.3.0
    environment:
      # Anyone who reaches the port may look, and nobody can log in.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/warmfleet/dashboards/cache.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/warmfleet/dashboards:ro
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  cache:
  prometheus:
