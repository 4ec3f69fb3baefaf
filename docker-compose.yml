# Run deploy/new-env.sh once, then `docker compose up --detach`. See docs/deploy.md.

x-agent-reach: &agent-reach
  build: .
  restart: unless-stopped
  init: true
  # Long enough for sends in flight to finish, so that a deploy causes no unknown outcomes.
  stop_grace_period: 2m
  environment:
    PUBLIC_URL: ${PUBLIC_URL:-http://127.0.0.1:8080}
    REDIS_PASSWORD: ${REDIS_PASSWORD:?run deploy/new-env.sh}
    PAYLOAD_KEY: ${PAYLOAD_KEY:?run deploy/new-env.sh}
    LINK_KEY: ${LINK_KEY:?run deploy/new-env.sh}
    AGENT_KEY: ${AGENT_KEY:?run deploy/new-env.sh}
    OPERATOR_KEY: ${OPERATOR_KEY:?run deploy/new-env.sh}
    WEBHOOK_URL: ${WEBHOOK_URL:?run deploy/new-env.sh}
    WEBHOOK_SECRET: ${WEBHOOK_SECRET:?run deploy/new-env.sh}
  volumes:
    - ./deploy:/etc/agent-reach:ro
    - agent-reach:/var/lib/agent-reach
  depends_on:
    temporal: {condition: service_healthy}
    redis: {condition: service_healthy}

x-checks: &checks
  interval: 5s
  timeout: 5s
  retries: 12
  start_period: 60s

services:
  postgresql:
    image: postgres:15.3-alpine
    restart: unless-stopped
    environment:
      POSTGRES_USER: temporal
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run deploy/new-env.sh}
    volumes:
      - postgresql:/var/lib/postgresql/data
    healthcheck:
      <<: *checks
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, temporal]

  temporal:
    image: temporalio/auto-setup:1.21.1
    restart: unless-stopped
    environment:
      DB: postgres12 # the schema with custom search attributes, for PostgreSQL 12 and later
      DB_PORT: "5432"
      POSTGRES_SEEDS: postgresql
      POSTGRES_USER: temporal
      POSTGRES_PWD: ${POSTGRES_PASSWORD:?run deploy/new-env.sh}
      DEFAULT_NAMESPACE_RETENTION: 168h
      SKIP_ADD_CUSTOM_SEARCH_ATTRIBUTES: "true" # skips the image's samples; the workers register their own
      DYNAMIC_CONFIG_FILE_PATH: config/dynamicconfig/agent-reach.yaml
    volumes:
      - ./deploy/temporal.yaml:/etc/temporal/config/dynamicconfig/agent-reach.yaml:ro
    ports:
      - 127.0.0.1:7233:7233
    depends_on:
      postgresql: {condition: service_healthy}
    healthcheck:
      <<: *checks
      test: [CMD, temporal, operator, namespace, describe, --address, "temporal:7233", default]

  temporal-ui:
    image: temporalio/ui:2.16.1
    restart: unless-stopped
    environment:
      TEMPORAL_ADDRESS: temporal:7233
      # This URL is called by the operator's browser, not by the container.
      TEMPORAL_CODEC_ENDPOINT: ${PUBLIC_URL:-http://127.0.0.1:8080}/codec
      TEMPORAL_CODEC_INCLUDE_CREDENTIALS: "true" # sends the console's session cookie
    ports:
      - 127.0.0.1:8233:8080
    depends_on:
      temporal: {condition: service_healthy}
    healthcheck:
      <<: *checks
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8080/"]

  redis:
    image: redis:7.0.11-alpine
    restart: unless-stopped
    command: [--appendonly, "yes", --requirepass, "${REDIS_PASSWORD:?run deploy/new-env.sh}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?run deploy/new-env.sh}
    volumes:
      - redis:/data
    healthcheck:
      <<: *checks
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]

  worker:
    <<: *agent-reach
    command: [worker, --config, /etc/agent-reach/reach.yaml, --metrics-host, 0.0.0.0, --metrics-port, "9464"]
    healthcheck:
      <<: *checks
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9464/metrics')"]
    deploy:
      replicas: 2

  gateway:
    <<: *agent-reach
    command: [gateway, --config, /etc/agent-reach/reach.yaml, --host, 0.0.0.0, --port, "8080"]
    ports:
      - 127.0.0.1:8080:8080
    healthcheck:
      <<: *checks
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/healthz')"]

volumes:
  agent-reach:
  postgresql:
  redis:
