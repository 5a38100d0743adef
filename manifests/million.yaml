# fpfactory generate manifests/million.yaml --out s3://BUCKET/million
# A million fingers on a cluster of GPUs.
identities: 1000000
impressions: 11
generators: [cgan-w1, cgan-w20]
precision: float16
shard_identities: 250
