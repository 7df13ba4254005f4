#!/bin/sh
# What `make cluster` runs, in a new network namespace: a master, a worker, and a run with actors on them.
set -eu
ip link set lo up
trap '"$1" cluster stop' EXIT
trap 'exit 130' INT TERM
"$1" cluster start --cpus 0 --address 127.0.0.1
"$1" cluster join localhost:8010 --cpus 2
"$1" cluster status
"$1" train ppo CartPole-v1 --cluster localhost:8010 --actors 2
