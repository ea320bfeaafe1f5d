# Mechanic: a learned scale for all that the model's own optimizer has moved the weights.
_target_: lightning_hypertune.LearningRateCallback
method: mechanic
bounds: null  # [0.1,10]
