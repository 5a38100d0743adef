# fpfactory train-recognizer manifests/bundled/recognizer.yaml --out out/recognizer
# Continues recognizer-base.yaml with more images that show no finger, since that model takes small text for ridges.
# It also appends the embedding of `recognizer-fast`, and sets the thresholds on real validation prints.
init: out/recognizer-base
shortlist: recognizer-fast
generators: [cgan-w1, cgan-w20, ridge-w1, ridge-w20, procedural=2]
lookalikes: 2
size: 304
hardship: 0.7
validation: data/validation
seed: 1
crop: 128
crops_per_print: 5
together: 2
batch: 40
page_share: 0.33
mask_weight: 10
augmentation: 0.4
learning_rate: 0.0025
weight_decay: 0.05
warmup_steps: 10
average_steps: 20
steps: 220
decay_until: 220
checkpoint_every: 55
snapshot_every: 100000
loaders: 1
