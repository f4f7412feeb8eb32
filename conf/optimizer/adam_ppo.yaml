# Adam at a rate at which PPO's critic keeps up with its actor on small environments.
defaults:
  - adam
  - _self_

learning_rate: 0.003
