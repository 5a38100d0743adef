# fpfactory train-generator manifests/bundled/cgan-w20.yaml --out out/cgan-w20
# w_app moves only z_id's share of the appearance, so this continues cgan-w1 at its final learning rate.
data: [data/inked, data/live]
init: out/cgan-w1
cgan: {hardship: 1, decay_until: 1}
w_app: 20
steps: 500
average_images: 200
