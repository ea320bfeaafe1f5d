# TPE, with Hyperband to stop weak trials early.
method: tpe_hyperband
