# fpfactory train-recognizer manifests/bundled/recognizer-fast-base.yaml --out out/recognizer-fast-base
# `recognizer-fast`'s first stage, on procedural prints. recognizer-fast.yaml goes on from it.
data: data/recognizer-fast-base
backbone: steered
batch: 24
together: 4
steps: 2600
decay_until: 3400
warmup_steps: 30
average_steps: 60
checkpoint_every: 100
snapshot_every: 10000
