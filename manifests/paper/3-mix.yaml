# fpfactory generate manifests/paper/3-mix.yaml --out s3://BUCKET/mix
# The paper's best data. For one generator alone, or fewer identities, give --generator or --identities.
generators: [s3://BUCKET/fpgc/w1, s3://BUCKET/fpgc/w20]
identities: 80000
impressions: 11
precision: float16
