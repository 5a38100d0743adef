# fpfactory train-recognizer manifests/bundled/recognizer-base.yaml --out out/recognizer-base
# The bundled recognizer's descriptors, which take an hour on two cores. recognizer.yaml completes the model.
generators: [cgan-w1, cgan-w20, ridge-w1, ridge-w20, procedural=2]
lookalikes: 2
size: 304
hardship: 0.7
validation: data/validation
backbone: dense
crop: 128
crops_per_print: 4
together: 2
batch: 32
augmentation: 0.5
learning_rate: 0.008
weight_decay: 0.05
warmup_steps: 10
average_steps: 40
steps: 2200
decay_until: 2200
checkpoint_every: 50
snapshot_every: 100000
loaders: 1
