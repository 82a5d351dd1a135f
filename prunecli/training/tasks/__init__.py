"""What a batch and a model's output mean: a loss to train on, and scores."""
