# Baton's four services behind one port. Each scales alone; see docs/guides/docker.md.
#
#   docker compose up --detach
#   docker compose up --detach --no-recreate --scale preprocess=4 --scale engine=2 --scale detok=2 --scale api=2
name: baton

x-confined: &confined
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: {driver: local}  # which rotates

# A name with no value is passed on if it is set, and left unset otherwise.
x-proxies: &proxies
  HTTP_PROXY:
  HTTPS_PROXY:
  NO_PROXY:
  http_proxy:
  https_proxy:
  no_proxy:

x-environment: &environment
  <<: *proxies
  BATON_MODEL: ${BATON_MODEL:-${MODEL_ID:-HuggingFaceTB/SmolLM2-360M-Instruct}}
  BATON_REVISION:
  BATON_CLUSTER_KEY:
  # Without BATON_CLUSTER_KEY, the first container to start writes a random key here for all of them.
  BATON_CLUSTER_KEY_FILE: /var/lib/baton/cluster.key
  HF_HOME: /data
  HF_TOKEN:
  HUGGING_FACE_HUB_TOKEN:
  HF_ENDPOINT:
  HF_HUB_OFFLINE:
  SSL_CERT_FILE:
  REQUESTS_CA_BUNDLE:

x-worker-environment: &worker-environment
  <<: *environment
  # .env reaches every service, and only the API needs the clients' key and the store's URL. Empty counts as unset.
  BATON_API_KEY: ""
  VLLM_API_KEY: ""
  BATON_RESPONSE_STORE: ""

x-build: &build
  context: .
  args: *proxies
  secrets: [ca]
  network: ${BUILD_NETWORK:-default}  # On Linux, `host` lets the build reach a proxy on 127.0.0.1.

x-service: &service
  <<: *confined
  init: true
  stop_grace_period: 40s  # more than BATON_SHUTDOWN_GRACE
  env_file: [{path: .env, required: false}]  # for every other BATON_* setting
  extra_hosts: ["host.docker.internal:host-gateway"]  # for a proxy on the host; only Docker Desktop has it unasked
  tmpfs: [/tmp]
  volumes:
    - ${MODEL_CACHE:-cache}:/data
    - ${MODEL_FOLDERS:-models}:/models:ro
    - state:/var/lib/baton
    - kernels:/home/baton
    # A CA bundle appears at the path that it has on the host.
    - ${SSL_CERT_FILE:-./deploy/docker/no-pem.txt}:${SSL_CERT_FILE:-/etc/baton/no-ssl-cert-file}:ro
    - ${REQUESTS_CA_BUNDLE:-./deploy/docker/no-pem.txt}:${REQUESTS_CA_BUNDLE:-/etc/baton/no-requests-ca-bundle}:ro

x-healthcheck: &healthcheck
  interval: 10s
  timeout: 10s
  start_period: 1h  # The first start downloads the model.

services:
  proxy:
    <<: *confined
    image: haproxy:3.2-alpine
    # Mounted files keep the host's owner and mode. So HAProxy reads them as root, and then serves as user 99.
    user: root
    cap_add: [DAC_OVERRIDE, SETUID, SETGID, KILL]
    # Docker's published ports bypass the host's firewall, so other machines get in only with BATON_HOST=0.0.0.0.
    ports: ["${BATON_HOST:-127.0.0.1}:${BATON_PORT:-8000}:8000"]
    environment:
      BATON_SSL_CERTFILE:
      BATON_SSL_KEYFILE:
      BATON_SSL_CA_CERTS:
      BATON_SSL_CERT_REQS: "${BATON_SSL_CERT_REQS:-0}"
    volumes:
      - ./deploy/docker/haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro
      - ${BATON_SSL_CERTFILE:-./deploy/docker/no-pem.txt}:/etc/baton/server.pem:ro
      - ${BATON_SSL_KEYFILE:-./deploy/docker/no-pem.txt}:/etc/baton/server.pem.key:ro
      - ${BATON_SSL_CA_CERTS:-./deploy/docker/no-pem.txt}:/etc/baton/clients.pem:ro
    tmpfs: [/tmp]
    stop_grace_period: 40s
    healthcheck:
      <<: *healthcheck
      test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:8001/live"]
    depends_on: [api]

  api:
    <<: *service
    build: {<<: *build, target: api}
    command: [api]
    environment:
      <<: *environment
      BATON_HOST: 0.0.0.0
      BATON_PORT: "8000"
      BATON_API_KEY:
      # The proxy ends TLS.
      BATON_SSL_CERTFILE: ""
      BATON_SSL_KEYFILE: ""
      BATON_SSL_CA_CERTS: ""
      BATON_SSL_CERT_REQS: ""
      BATON_PREPROCESS_ADDRESSES: tcp://preprocess:7100
      BATON_ENGINE_ADDRESSES: tcp://engine:7200
      BATON_DETOK_ADDRESSES: tcp://detok:7300
      BATON_RESPONSE_STORE: ${BATON_RESPONSE_STORE:-redis://store:6379}
    networks: [default, store]
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, -IS, /usr/local/bin/probe.py, /health, "8000"]
    # Services start in any order. This makes them stop in the right one: the workers outlive the last streams.
    depends_on: [preprocess, engine, detok, store]

  # The stored responses of all API replicas. It has no password, so it is on a network that only they join.
  store:
    <<: *confined
    image: valkey/valkey:8.1-alpine
    user: valkey
    command: [--appendonly, "yes", --maxmemory, "${STORE_MEMORY:-1gb}", --maxmemory-policy, noeviction, --protected-mode, "no"]
    networks: [store]
    volumes:
      - responses:/data
    stop_grace_period: 40s
    healthcheck:
      <<: *healthcheck
      test: [CMD, valkey-cli, ping]

  preprocess:
    <<: *service
    build: {<<: *build, target: preprocess}
    command: [preprocess]
    environment:
      <<: *worker-environment
      BATON_LISTEN: tcp://0.0.0.0:7100
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, -IS, /usr/local/bin/probe.py, /health, "7101"]

  engine:
    <<: *service
    build:
      <<: *build
      target: engine
      args:
        <<: *proxies
        TORCH_INDEX:
    command: [engine]
    environment:
      <<: *worker-environment
      BATON_LISTEN: tcp://0.0.0.0:7200
      BATON_LOCAL_ENGINES:
    shm_size: 2gb  # for the ranks of a parallel engine
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, -IS, /usr/local/bin/probe.py, /health, "7201"]

  detok:
    <<: *service
    build: {<<: *build, target: detok}
    command: [detok]
    environment:
      <<: *worker-environment
      BATON_LISTEN: tcp://0.0.0.0:7300
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, -IS, /usr/local/bin/probe.py, /health, "7301"]

  prometheus:
    <<: *confined
    profiles: [monitoring]
    # The monitoring files are copied and not mounted, since a checkout may be readable only by its owner.
    build:
      context: deploy/monitoring
      dockerfile_inline: |
        FROM prom/prometheus:v3.5.0
        COPY --chmod=644 prometheus.yml /etc/prometheus/prometheus.yml
    # The API's /metrics needs the key, which Prometheus takes only from a file. Of several keys, it gets the first.
    environment:
      BATON_API_KEY:
    entrypoint:
      - sh
      - -c
      - >-
        printf %s "$${BATON_API_KEY%%[, ]*}" > /tmp/api-key &&
        exec prometheus --config.file=/etc/prometheus/prometheus.yml --storage.tsdb.path=/prometheus
    tmpfs: [/tmp]
    volumes:
      - prometheus:/prometheus

  grafana:
    <<: *confined
    profiles: [monitoring]
    build:
      context: deploy/monitoring
      dockerfile_inline: |
        FROM grafana/grafana:12.1.0
        COPY --chmod=644 datasource.yml /etc/grafana/provisioning/datasources/baton.yml
        COPY --chmod=644 dashboard.json /etc/grafana/dashboard.json
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    environment:
      # Anyone on this machine may look, and nobody can log in with the well-known first password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboard.json
    tmpfs: [/tmp]
    volumes:
      - grafana:/var/lib/grafana
    depends_on: [prometheus]

networks:
  store: {internal: true}

secrets:
  ca:
    file: ${SSL_CERT_FILE:-${REQUESTS_CA_BUNDLE:-./deploy/docker/no-pem.txt}}

volumes:
  cache:
  models:
  state:
  kernels:
  responses:
  prometheus:
  grafana:
