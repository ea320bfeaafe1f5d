# A learned multiplier on the model's own learning rate and schedule.
_target_: lightning_hypertune.LearningRateCallback
method: hypergradient
bounds: null  # [0.1,10]
