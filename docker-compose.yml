# coldthread on one machine, for trying it out. The passwords are examples, and every port is on 127.0.0.1 only.
#
#   docker compose up -d
#   docker compose logs console          # has a link that signs you in
#   docker compose run --rm worker plan
#
# Point your LangGraph checkpointer at postgres://coldthread:coldthread@127.0.0.1:5432/langgraph.
# The queue lives in Postgres. To keep it in Redis:
#
#   QUEUE_URL=redis://redis:6379 docker compose --profile redis up -d
name: coldthread

x-s3-credentials: &s3-credentials
  AWS_ACCESS_KEY_ID: coldthread
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:-coldthread-secret}

x-seaweedfs-image: &seaweedfs-image chrislusf/seaweedfs:4.18

x-environment: &environment
  <<: *s3-credentials
  AWS_ENDPOINT_URL: http://seaweedfs:8333
  AWS_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"
  COLDTHREAD_DATABASE_URL: postgres://coldthread:${POSTGRES_PASSWORD:-coldthread}@postgres:5432/langgraph
  COLDTHREAD_QUEUE_URL: ${QUEUE_URL:-}
  COLDTHREAD_STORE: s3://coldthread/threads

x-coldthread: &coldthread
  build: .
  init: true
  restart: unless-stopped
  # SIGTERM lets the job in hand finish.
  stop_grace_period: 2m
  read_only: true
  cap_drop: [ALL]
  volumes:
    # Every command reads ./coldthread.yaml.
    - ./config/support-bot.yaml:/app/coldthread.yaml:ro
  depends_on:
    postgres: { condition: service_healthy }
    bucket: { condition: service_completed_successfully }
    redis: { condition: service_healthy, required: false }

services:
  worker:
    <<: *coldthread
    environment: *environment

  console:
    <<: *coldthread
    # The same port inside and outside, so that the sign-in link is right.
    command: [serve, --no-workers, --host, 0.0.0.0, --port, "${CONSOLE_PORT:-8420}"]
    environment:
      <<: *environment
      COLDTHREAD_API_TOKEN: ${COLDTHREAD_API_TOKEN:-}
      HEALTH_PORT: ${CONSOLE_PORT:-8420}
    ports: ["127.0.0.1:${CONSOLE_PORT:-8420}:${CONSOLE_PORT:-8420}"]

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: coldthread
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-coldthread}
      POSTGRES_DB: langgraph
    ports: ["127.0.0.1:${POSTGRES_PORT:-5432}:5432"]
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, coldthread, -d, langgraph]
      interval: 2s
      retries: 30

  seaweedfs:
    image: *seaweedfs-image
    restart: unless-stopped
    # Only S3 checks credentials, so only S3 listens beyond the container.
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.peers=none
      - -master.telemetry=false
      - -master.volumePreallocate=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=100
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
    environment: *s3-credentials
    ports: ["127.0.0.1:${S3_PORT:-8333}:8333"]
    volumes: ["seaweedfs:/data"]
    healthcheck:
      test: [CMD, wget, -qO, /dev/null, "http://127.0.0.1:8333/healthz"]
      interval: 2s
      retries: 60

  bucket:
    image: *seaweedfs-image
    network_mode: service:seaweedfs
    entrypoint: [sh, -c]
    command:
      - |
        ask() { echo "$$1" | weed shell -master=127.0.0.1:9333; }
        exists() { ask s3.bucket.list | grep -qw coldthread; }
        exists || { ask "s3.bucket.create -name coldthread" && exists; }
    depends_on:
      seaweedfs: { condition: service_healthy }

  redis:
    image: redis:7
    profiles: [redis]
    restart: unless-stopped
    command: [redis-server, --appendonly, "yes", --maxmemory-policy, noeviction]
    ports: ["127.0.0.1:${REDIS_PORT:-6379}:6379"]
    volumes: ["redis:/data"]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 2s
      retries: 30

volumes:
  postgres:
  seaweedfs:
  redis:
