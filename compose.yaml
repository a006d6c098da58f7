# A three-member etcd, `rollbook serve`, and an engine with its sidecar. docs/deploy.md says what is tested.
#
#   ROLLBOOK_TOKEN=$(openssl rand -hex 16) MODEL=/path/to/model.gguf docker compose up
#
# etcd has no authentication here, so its ports are not published.
name: rollbook

x-etcd: &etcd
  build:
    context: .
    dockerfile_inline: |
      FROM debian:trixie-slim
      RUN apt-get update && apt-get install -y --no-install-recommends etcd-server
      CMD ["etcd"]
  restart: unless-stopped

x-etcd-settings: &etcd-settings
  ETCD_DATA_DIR: /data
  ETCD_LISTEN_CLIENT_URLS: http://0.0.0.0:2379
  ETCD_LISTEN_PEER_URLS: http://0.0.0.0:2380
  ETCD_INITIAL_CLUSTER: etcd-0=http://etcd-0:2380,etcd-1=http://etcd-1:2380,etcd-2=http://etcd-2:2380
  ETCD_AUTO_COMPACTION_MODE: periodic
  ETCD_AUTO_COMPACTION_RETENTION: 1h

x-rollbook: &rollbook
  build: { context: ., dockerfile: deploy/Dockerfile }
  restart: unless-stopped

services:
  etcd-0:
    <<: *etcd
    volumes: ["etcd-0:/data"]
    environment:
      <<: *etcd-settings
      ETCD_NAME: etcd-0
      ETCD_ADVERTISE_CLIENT_URLS: http://etcd-0:2379
      ETCD_INITIAL_ADVERTISE_PEER_URLS: http://etcd-0:2380
  etcd-1:
    <<: *etcd
    volumes: ["etcd-1:/data"]
    environment:
      <<: *etcd-settings
      ETCD_NAME: etcd-1
      ETCD_ADVERTISE_CLIENT_URLS: http://etcd-1:2379
      ETCD_INITIAL_ADVERTISE_PEER_URLS: http://etcd-1:2380
  etcd-2:
    <<: *etcd
    volumes: ["etcd-2:/data"]
    environment:
      <<: *etcd-settings
      ETCD_NAME: etcd-2
      ETCD_ADVERTISE_CLIENT_URLS: http://etcd-2:2379
      ETCD_INITIAL_ADVERTISE_PEER_URLS: http://etcd-2:2380

  serve:
    <<: *rollbook
    ports: ["127.0.0.1:7380:7380", "127.0.0.1:7381:7381"]
    environment:
      ETCD_ENDPOINTS: etcd-0,etcd-1,etcd-2
      ROLLBOOK_TOKEN: ${ROLLBOOK_TOKEN:?set ROLLBOOK_TOKEN to a secret of 16 characters or more}

  engine:
    build:
      context: .
      dockerfile_inline: |
        FROM condaforge/miniforge3
        RUN conda install -y "llama.cpp=*=cpu*"
        ENTRYPOINT ["llama-server"]
    command: --model /model.gguf --alias local --host 0.0.0.0 --port 8000 --metrics
    volumes: ["${MODEL:?set MODEL to the path of a GGUF file}:/model.gguf:ro"]
    restart: unless-stopped

  sidecar:
    <<: *rollbook
    command: register --url http://engine:8000
    depends_on: [engine] # So that it stops first, and drains.
    stop_grace_period: 40s
    environment:
      ETCD_ENDPOINTS: etcd-0,etcd-1,etcd-2

volumes:
  etcd-0:
  etcd-1:
  etcd-2:
