"""From a model, a loss function and an optimiser to the graphs of a step."""
