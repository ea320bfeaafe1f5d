# The tree-structured Parzen estimator.
method: tpe
