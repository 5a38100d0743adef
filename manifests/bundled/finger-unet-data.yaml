# fpfactory generate manifests/bundled/finger-unet-data.yaml --out data/finger-unet
# What the bundled enhancer learns from: every skin and kind, with truth.
# For the bundled weights, the prints of the two ridge models had a hardship of 0.5.
generators: [procedural=2, ridge-w1, ridge-w20]
identities: 360
impressions: 4
seed: 7100011
truth: true
size: 384
skin: {normal: 3, dry: 1, wet: 1, worn: 1}
kind: {plain: 4, rolled: 1, latent: 1}
