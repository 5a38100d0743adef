# fpfactory generate manifests/bundled/recognizer-fast-base-data.yaml --out data/recognizer-fast-base
# What `recognizer-fast` first trains on. Its seed is one that users are unlikely to evaluate on.
generators: procedural
identities: 1500
impressions: 4
seed: 7100001
truth: true
size: 384
skin: {normal: 5, dry: 2, wet: 1, worn: 1}
kind: {plain: 9, rolled: 2, latent: 1}
lookalikes: 2
