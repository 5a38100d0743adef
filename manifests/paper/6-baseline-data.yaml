# fpfactory generate manifests/paper/6-baseline-data.yaml --out s3://BUCKET/baseline
# Each identity is one plain StyleGAN2 image, 11 times. Train on it with 4-backbones.yaml and --data.
generators: s3://BUCKET/plain
identities: 80000
impressions: 11
precision: float16
