#!/bin/sh
# PARL's examples with the changes of docs/parl.md alone, each for a short time. It works on a copy.
#
#     benchmarks/parl_examples.sh PATH/TO/PARL/examples [EXAMPLE ...]
#
# QuickStart and DQN run whole, and log their test returns. DQN_variant imports tqdm.
set -e
manual=$(realpath "$(dirname "$0")/../docs/parl.md")
python=${PYTHON:-python}
examples=$1
shift
copy=$(mktemp -d)
for name in ${@:-QuickStart DQN DQN_variant DDPG TD3 SAC OAC PPO}; do
    cp -r "$examples/$name" "$copy"
    (
        cd "$copy/$name"
        sed -n '/^sed -E/,/\.py$/p' "$manual" | sh
        echo "== $name"
        case $name in
        QuickStart | DQN) $python train.py ;;
        DQN_variant) $python train.py --env BreakoutNoFrameskip-v4 --algo DDQN --warmup_size 100 --train_total_steps 10 ;;
        PPO)
            $python train.py --env HalfCheetah-v4 --continuous_action --train_total_steps 4096
            $python train.py --env_num 2 --train_total_steps 256
            ;;
        *) $python train.py --env Hopper-v4 --train_total_steps 10300 ;;
        esac
    )
done
rm -r "$copy"
