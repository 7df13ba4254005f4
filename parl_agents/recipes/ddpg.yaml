extends: td3
sections:
  default:
    critics: 1
    target_noise: 0.0
    policy_delay: 1
