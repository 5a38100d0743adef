# fpfactory generate manifests/bundled/recognizer-fast-data.yaml --out data/recognizer-fast
# What `recognizer-fast` last trains on: the `ridge` pair, whose appearance is learnt from real prints.
generators: [ridge-w1, ridge-w20]
identities: 800
impressions: 4
seed: 7100011
truth: true
hardship: 0.5
size: 384
kind: {plain: 5, rolled: 1}
