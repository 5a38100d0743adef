# fpfactory train-recognizer manifests/bundled/recognizer-fast.yaml --out out/recognizer-fast
# `recognizer-fast`. Real validation prints pick its snapshot and set its thresholds.
# The bundled card leaves out `training_data`, which holds local paths and is in no hash.
init: out/recognizer-fast-base
data: data/recognizer-fast
validation: data/validation
batch: 32
together: 4
learning_rate: 0.001
steps: 400
decay_until: 400
average_steps: 40
snapshot_every: 200
checkpoint_every: 100
