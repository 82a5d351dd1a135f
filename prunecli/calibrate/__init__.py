"""Repairing a pruned model from unlabelled samples.

`repair.py` makes a `Plan` of what may change, and `calibration.py` carries it out. `sequential.py` is the pass through
the model: `forward/` brings every batch to the same layer, `layerwise/` fits that layer in closed form, and
`gradient/` then trains each block. `ranking.py` goes over the same layer inputs to score channels for `slim`.
"""
