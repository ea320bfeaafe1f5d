# Bayesian optimisation with a Gaussian process.
method: gp
