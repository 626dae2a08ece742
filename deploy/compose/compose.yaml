# This stack runs one server on one GPU, with Prometheus and Grafana (see docs/deployment.md).
# Nothing here authenticates its clients, so every port is published only on loopback.
name: fp4serve

services:
  fp4serve:
    image: fp4serve
    build: ../..
    pull_policy: build # Never pull someone else's image of that name.
    command: [serve, --device, cuda, --store, /var/lib/fp4serve, --allow-unauthenticated]
    environment:
      FP4SERVE_MODEL: ${FP4SERVE_MODEL:-${CHECKPOINT_FOLDER:+/checkpoint}}
      # These are passed through if they are set.
      FP4SERVE_REVISION:
      FP4SERVE_LAYERS:
      FP4SERVE_EXPERTS:
      FP4SERVE_QUANTIZE:
      FP4SERVE_ACTIVATIONS:
      HF_TOKEN:
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:8451:8451"]
    volumes:
      - ${CHECKPOINT_FOLDER:-no-checkpoint}:/checkpoint:ro
      - cache:/var/cache/fp4serve
      - store:/var/lib/fp4serve
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped # The server exits when its device fails.

  prometheus:
    image: prom/prometheus:v3.5.0
    command: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus]
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ../prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - metrics:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.3.1
    environment:
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/fp4serve.json
      # Anyone may look, and nobody can log in with the default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      # These turn off usage reports and downloads.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ../grafana/datasources.yaml:/etc/grafana/provisioning/datasources/fp4serve.yaml:ro
      - ../grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/fp4serve.yaml:ro
      - ../grafana/fp4serve.json:/etc/grafana/dashboards/fp4serve.json:ro
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  cache:
  store:
  metrics:
  no-checkpoint: # This empty volume is mounted when CHECKPOINT_FOLDER is unset.
