#!/bin/sh
# What `make cluster` runs, in a new network namespace: a master, a worker, and a run with actors on them.
set -eu
ip link set lo up
hostname 127.0.0.2  # xparl takes its address from the host's name, and refuses 127.0.0.1.
trap '"$1" cluster stop' EXIT
trap 'exit 130' INT TERM
"$1" cluster start --cpus 0
"$1" cluster join 127.0.0.2:8010 --cpus 2
"$1" cluster status
"$1" train ppo CartPole-v1 --cluster 127.0.0.2:8010 --actors 2
