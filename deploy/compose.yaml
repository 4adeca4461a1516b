# breakerd in front of the gateway simulator: `docker compose up --build`.
name: breakerd

x-breakerd: &breakerd
  build: ..
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  breakerd:
    <<: *breakerd
    environment:
      BREAKERD_UPSTREAM: http://gateway:8490
      # A published port can't reach a container's loopback.
      BREAKERD_LISTEN: 0.0.0.0:8480
      BREAKERD_ADMIN_LISTEN: 0.0.0.0:8481
    ports:
      - 127.0.0.1:8480:8480 # payments
      - 127.0.0.1:8481:8481 # state, metrics and health
    depends_on: [gateway]
    stop_grace_period: 70s # the shutdown delay (5 s) and the longest call (60 s), with room to spare

  gateway:
    <<: *breakerd
    command: [simulate, --listen, "0.0.0.0:8490"]
    ports:
      - 127.0.0.1:8490:8490 # to switch its faults
    healthcheck:
      disable: true # the image's check is for the sidecar
