"""From a model reference and a checkpoint to a module that holds its weights."""
