"""Names that are no settings, but that users may well give: Stable-Baselines3's, and our earlier ones."""

from __future__ import annotations

from collections.abc import Collection

from parl_agents.errors import InputError, unknown

NAMES = {
    "total_timesteps n_timesteps": "`steps`",
    "n_envs": "`num_envs`",
    "n_steps": "`rollout_steps`; for the n-step returns of an off-policy algorithm, `n_step`",
    "batch_size": "`minibatch_size`",
    "n_epochs": "`epochs`",
    "ent_coef": '`entropy_coeff`; for SAC\'s "auto", `learn_temperature`',
    "vf_coef": "`vf_loss_coeff`, at twice the value, as our value loss is half the squared error",
    "clip_range_vf": "`value_clip_range`",
    "normalize_advantage": "`normalize_advantages`",
    "lr_schedule": "`learning_rate_schedule`",
    "use_rms_prop optimizer_class": "`optimizer`",
    "rms_prop_eps": "`optimizer_epsilon`",
    "normalize normalize_kwargs": "`normalize_observations` and `scale_rewards`",
    "norm_obs": "`normalize_observations`",
    "norm_reward": "`scale_rewards`",
    "normalize_images": "`frame_normalization`",
    "policy": "`encoder`, which by default follows from the spaces; or a `model` of your own",
    "policy_kwargs": "the model's settings, such as `hidden_sizes` and `activation`, beside all others",
    "net_arch": "`hidden_sizes`",
    "activation_fn": "`activation`",
    "log_std_init": "`initial_log_scale`, which is log_std_init − log((high − low) / 2) of the action space",
    "share_features_extractor": "`shared_encoder`",
    "lstm_hidden_size": "`memory_size`, with `memory` set to lstm",
    "n_critics": "`critics`",
    "train_freq": "`rollout_steps`; with it, `updates_per_step` sets the number of updates",
    "gradient_steps": "`updates_per_step`, which is gradient_steps / (train_freq × n_envs)",
    "target_update_interval": "`target_update_every`, counted in updates",
    "exploration_fraction": "`exploration_steps`, counted in steps",
    "exploration_final_eps": "`final_epsilon`",
    "exploration_initial_eps": "none: ε starts at 1",
    "action_noise noise_type noise_std": "`exploration_noise`, which is Gaussian",
    "target_policy_noise": "`target_noise`",
    "save_replay_buffer": "`save_buffer`",
    "optimize_memory_usage": "none: the replay buffer always stores each observation once",
    "her replay_buffer_class replay_buffer_kwargs": "`hindsight`",
    "n_sampled_goal": "`hindsight_fraction`, which is n_sampled_goal / (n_sampled_goal + 1)",
    "goal_selection_strategy copy_info_dict": (
        "none: `hindsight` takes future goals, and stores the info if it is read"
    ),
    "use_sde sde_sample_freq": "none: there is no gSDE",
    "env_wrapper": "`wrappers`",
    "vec_env_cls": "`actors`, the number of worker processes",
    "eval_freq": "`eval_every`, counted in steps over all environments",
    "n_eval_episodes": "`eval_episodes`",
    "tensorboard_log": "none: every run folder holds TensorBoard's events",
    "verbose progress_bar": "none: in Python, quiet=True turns the progress lines off",
}
"""Our name for each of Stable-Baselines3's. Spaces separate those that share a row of docs/guides/sb3.md."""
RETIRED = {
    "unit_invariant": "normalisers are now always independent of units",
    "actor_values": "actors now record their values whenever the learner can use them",
}
"""The settings that earlier releases had, and why they are gone."""
_MEANT = {
    "lr": "Did you mean 'learning_rate'?",
    "discount": "Did you mean 'gamma'?",
    "render_mode": "To watch a trained agent, use `parl-agents video`.",
    "max_episode_steps": "It is an argument of the environment, so put it in env_kwargs.",
}
"""Common guesses whose spelling would lead to the wrong setting, or to none."""


def unknown_setting(name: str, known: Collection[str]) -> InputError:
    """The error for a setting that is not among `known`. A match by meaning beats one by spelling."""
    if name in RETIRED:
        return InputError(f"{name} is no longer a setting, as {RETIRED[name]}. Leave it out.")
    for theirs, ours in NAMES.items():
        if str(name).lower() in theirs.split():
            return InputError(f"Unknown setting {name!r}. It is Stable-Baselines3's; ours is {ours}.")
    if name in _MEANT:
        return InputError(f"Unknown setting {name!r}. {_MEANT[name]}")
    return unknown("setting", str(name), known)
