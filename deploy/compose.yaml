# Serves one dataset to this host's trainers, through shared memory:
#
#   mkdir -m 700 ~/sockets
#   DATA=/data/train SOCKETS=~/sockets OWNER=$(id -u):$(id -g) docker compose up --detach --wait
#
# Then Loader("train", 256, server="~/sockets/server.sock"). docs/deploy.md shows how to add TCP.
name: dataserver

services:
  dataserver:
    build: ..
    image: dataserver
    command: [serve, train=/data, --http=9100]
    user: ${OWNER:?set OWNER to the UID:GID of the trainers}
    volumes:
      - ${DATA:?set DATA to the dataset}:/data:ro
      - ${SOCKETS:?set SOCKETS to a folder of your own}:/run/dataserver
      - cache:/var/cache/dataserver
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    healthcheck:
      test:
        - CMD
        - python3
        - -c
        - from urllib.request import *; build_opener(ProxyHandler({})).open("http://127.0.0.1:9100/health")
      interval: 10s
      timeout: 5s
      start_period: 10m # a large dataset is indexed when it is first served

volumes:
  cache:
