# fpfactory train-generator manifests/bundled/stylegan2-base.yaml --out out/base
# The adversarial game on real prints, from the run of stylegan2-distilled.yaml.
init: out/distilled
data: data/inked
arch: stylegan2
stylegan2: {reduction: 2, patch_critic: true, warmup_steps: 150, synthesis_rate: 0.3, path_length: 0, augmentation_images: 100000}
recognizer: recognizer-fast
w_app: 0
w_id: 1
identity_margins: {same: 0.1, other: 0.9}
steps: 600
batch: 8
learning_rate: 0.0025
r1: 0.3
average_images: 1000
snapshot_every: 600
checkpoint_every: 100
