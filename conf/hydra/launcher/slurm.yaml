# One Slurm job for each trial. Set hydra.launcher.partition, .gres and so on for your cluster.
defaults:
  - submitit_slurm

timeout_min: 240
cpus_per_task: 4
# A job is warned this long before its time is up, checkpoints, and is requeued.
signal_delay_s: 120
# Hydra's own default is 0, which never requeues.
max_num_timeout: 20
