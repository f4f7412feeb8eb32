# The primary config of muster.Learner, whose caller supplies the loss and the data.
defaults:
  - search: grid
  - trainer: standard
  - strategy: auto
  - schedule: constant
  - optimizer: adam
  - data: null
  - model: mlp
  - task: null
  - experiment: null
  - _self_

task:
  name: (fed)
data:
  name: (fed)
