# Each group's options are its registered entries and the presets beside this file.
# An entry may choose for the groups above it, and a recipe for all of them.
# Default values live in the entries' signatures: see `muster list`.
defaults:
  - _self_
  - search: grid
  - trainer: standard
  - strategy: auto
  - schedule: constant
  - optimizer: adam
  - data: null
  - model: null
  - task: detection
  - experiment: null
