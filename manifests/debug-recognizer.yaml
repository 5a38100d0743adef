# fpfactory train-recognizer manifests/debug-recognizer.yaml --data DATASET --out URI
# A few seconds of training, to try a cluster and its storage.
steps: 40
batch: 8
checkpoint_every: 5
