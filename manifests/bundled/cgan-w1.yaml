# fpfactory train-generator manifests/bundled/cgan-w1.yaml --out out/cgan-w1
# docs/models.md has the commands that make the two datasets.
data: [data/inked, data/live]
cgan: {hardship: 1}
w_app: 1
snapshot_every: 4000
