# SGD at the rate that DARTS and CARS train their weights with.
defaults:
  - sgd
  - _self_

learning_rate: 0.025
