# fpfactory train-generator manifests/bundled/stylegan2.yaml --out out/stylegan2
# The paper's sweep, in three branches of the run of stylegan2-base.yaml. The branch w20 is bundled.
init: out/base
data: data/inked
arch: stylegan2
stylegan2: {reduction: 2, patch_critic: true, synthesis_rate: 0.3, mapping_rate: 50, path_length: 0, augmentation_images: 100000}
recognizer: recognizer-fast
w_app: [20, 1, 0]
w_id: 1
identity_margins: {same: 0.1, other: 0.9}
appearance_margins: {same: 0.001, other: 0.1}
steps: 150
seed: 1
batch: 8
learning_rate: 0.0025
r1: 0.3
average_images: 1000
checkpoint_every: 50
