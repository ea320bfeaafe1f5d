# With --multirun, each job becomes a SLURM job with one task for each rank. Needs hydra-submitit-launcher.
defaults:
  - submitit_slurm

nodes: ${trainer.num_nodes}
tasks_per_node: ${trainer.devices}
gpus_per_node: ${trainer.devices}
cpus_per_task: 4
timeout_min: 240
