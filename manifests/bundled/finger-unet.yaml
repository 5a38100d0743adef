# fpfactory train-enhancer manifests/bundled/finger-unet.yaml --out out/finger-unet
# The bundled enhancer. finger-unet-data.yaml makes its data.
data: data/finger-unet
crop: 112
batch: 16
steps: 3200
decay_until: 3200
learning_rate: 0.008
weight_decay: 0.03
warmup_steps: 60
average_steps: 50
snapshot_every: 800
checkpoint_every: 200
