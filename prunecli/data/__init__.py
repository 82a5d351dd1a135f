"""From a data reference to batches."""
