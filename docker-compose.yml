# The whole stack on one host. See docs/operations.md.
#
#   for name in TOKEN SEND_TOKEN REDIS_PASSWORD; do
#     echo "ROLLWATCH_$name=$(openssl rand -hex 32)"
#   done > .env
#   docker compose --profile demo up --build -d

x-rollwatch: &rollwatch
  build:
    context: .
    dockerfile: deploy/Dockerfile
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 30s
  environment: &environment
    ROLLWATCH_CONFIG: /etc/rollwatch/rollwatch.toml
  volumes:
    - &settings ./deploy/compose/rollwatch.toml:/etc/rollwatch/rollwatch.toml:ro
  depends_on: &needs-kafka
    kafka: {condition: service_healthy}

x-health: &health
  interval: 10s
  timeout: 10s
  retries: 6
  start_period: 30s

services:
  kafka:
    # Not 4.3 or 4.4, which can lose alerts in a crash: KAFKA-20734.
    image: apache/kafka:${KAFKA_VERSION:-4.2.2}
    restart: unless-stopped
    environment:
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: INTERNAL://:19092,HOST://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: INTERNAL://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INTERNAL:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: "1"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: "0"
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      <<: *health
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:19092", --list]
      timeout: 30s

  redis:
    image: redis:7.4.11-alpine
    restart: unless-stopped
    environment:
      REDISCLI_AUTH: &password ${ROLLWATCH_REDIS_PASSWORD:?put a random password in .env, as docs/operations.md shows}
    command:
      [redis-server, --appendonly, "yes", --maxmemory, 2gb, --maxmemory-policy, noeviction, --requirepass, *password]
    volumes: ["redis:/data"]
    healthcheck:
      <<: *health
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]

  worker:
    <<: *rollwatch
    command: [worker, --listen, "0.0.0.0:9464"]
    environment:
      <<: *environment
      ROLLWATCH_REDIS_PASSWORD: *password
    deploy:
      replicas: 2
    depends_on:
      <<: *needs-kafka
      redis: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9464/readyz')"]

  relay:
    <<: *rollwatch
    command: [relay, --listen, "0.0.0.0:9465"]
    volumes:
      - *settings
      - alerts:/var/lib/rollwatch
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9465/readyz')"]

  server:
    <<: *rollwatch
    command: [serve, --listen, "0.0.0.0:8470"]
    environment:
      <<: *environment
      ROLLWATCH_TOKEN: ${ROLLWATCH_TOKEN:?put a random token in .env, as docs/operations.md shows}
      ROLLWATCH_SEND_TOKEN: ${ROLLWATCH_SEND_TOKEN:-}
    ports: ["127.0.0.1:8470:8470"]
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8470/readyz')"]

  prometheus:
    image: quay.io/prometheus/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./deploy/compose/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/prometheus/rules.yml:/etc/prometheus/rules.yml:ro
      - prometheus:/prometheus
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:9090/-/ready"]

  alertmanager:
    image: quay.io/prometheus/alertmanager:v0.34.0
    restart: unless-stopped
    command:
      - --config.file=/etc/alertmanager/alertmanager.yml
      - --storage.path=/alertmanager
      - --cluster.listen-address=
    ports: ["127.0.0.1:9093:9093"]
    volumes:
      - ./deploy/compose/alertmanager.yml:/etc/alertmanager/alertmanager.yml:ro
      - alertmanager:/alertmanager
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:9093/-/ready"]

  demo:
    <<: *rollwatch
    profiles: [demo]
    command: [demo, --forever]

volumes:
  kafka:
  redis:
  alerts:
  prometheus:
  alertmanager:
