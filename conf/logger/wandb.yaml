_target_: lightning.pytorch.loggers.WandbLogger
save_dir: ${hydra:runtime.output_dir}
project: hypertune
entity: null
name: null
group: ${hydra:runtime.choices.recipe}
offline: false
